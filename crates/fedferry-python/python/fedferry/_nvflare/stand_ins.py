"""The names that scripts take from NVFlare, for a site that does not have it. The values are those of its wire."""

from enum import StrEnum

from fedferry.client import AnalyticsDataType as AnalyticsDataType
from fedferry.client import FLModel as FLModel
from fedferry.client import ParamsType as ParamsType


class LogWriterName(StrEnum):
    MLFLOW = "MLFLOW"
    TORCH_TB = "TORCH_TENSORBOARD"
    WANDB = "WEIGHTS_AND_BIASES"


class FLMetaKey:
    """Keys of an FLModel's meta."""

    CONFIGS = "configs"
    CURRENT_ROUND = "current_round"
    INITIAL_METRICS = "initial_metrics"
    JOB_ID = "job_id"
    NUM_STEPS_CURRENT_ROUND = "NUM_STEPS_CURRENT_ROUND"
    SITE_NAME = "site_name"
    START_ROUND = "start_round"
    SUBMIT_MODEL_NAME = "submit_model_name"
    TOTAL_ROUNDS = "total_rounds"
    VALIDATE_TYPE = "validate_type"


MetaKey = FLMetaKey


class AlgorithmConstants:
    FEDPROX_MU = "fedprox_mu"
    SCAFFOLD_CTRL_DIFF = "scaffold_c_diff"
    SCAFFOLD_CTRL_GLOBAL = "scaffold_c_global"


class AppConstants:
    CURRENT_ROUND = "current_round"
    NUM_ROUNDS = "num_rounds"
    START_ROUND = "start_round"
    TASK_SUBMIT_MODEL = "submit_model"
    TASK_TRAIN = "train"
    TASK_VALIDATION = "validate"


class ModelName:
    BEST_MODEL = "best_model"
    FINAL_MODEL = "final_model"


class ValidateType:
    BEFORE_TRAIN_VALIDATE = "before_train_validate"
    MODEL_VALIDATE = "model_validate"


class NPConstants:
    NUMPY_KEY = "numpy_key"
