"""A site's part in boosting. It needs XGBoost: pip install xgboost"""

import fedferry.client as flare
import numpy as np
import xgboost

from regression import Site

flare.init()
site = Site(flare.get_site_name())
data, test_data = xgboost.DMatrix(site.x, site.y), xgboost.DMatrix(site.test_x)

while task := flare.receive():
    forest = xgboost.Booster(model_file=bytearray(task.params["json"])) if task.params else None
    if forest and flare.is_evaluate():
        loss = ((forest.predict(test_data) - site.test_y) ** 2).mean()
        flare.send(flare.FLModel(metrics={"test_loss": loss}), weight=len(site.test_y))
        continue

    grown = xgboost.train(flare.job_config(), data, num_boost_round=1, xgb_model=forest)
    newest = grown[grown.num_boosted_rounds() - 1].save_raw("json")
    flare.send(flare.FLModel(), weight=len(site.y), models={"trees": {"json": np.frombuffer(newest, np.uint8)}})
