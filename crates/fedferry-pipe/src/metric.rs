use std::time::{SystemTime, UNIX_EPOCH};

use fedferry_core::{Dxo, Map, Value};

use crate::{Error, Message};

const DATA_TYPE: &str = "analytics_data_type";

/// One logged value.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Metric {
    /// Its name, such as `loss`.
    pub tag: String,
    /// The value.
    pub value: Value,
    /// The name of one of NVFlare's analytics data types, such as `SCALAR`.
    pub data_type: String,
    /// Its place on a curve.
    pub step: Option<u64>,
    /// The round in which it was logged.
    pub round: Option<u64>,
    /// When it was logged, in seconds since 1970.
    pub time: f64,
}

impl Metric {
    /// A number, logged now.
    pub fn scalar(tag: &str, value: f64, step: u64) -> Self {
        let time = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs_f64();
        Self { tag: tag.into(), value: value.into(), data_type: "SCALAR".into(), step: Some(step), round: None, time }
    }

    /// The analytic DXO that NVFlare's receivers read.
    pub fn to_dxo(&self) -> Dxo {
        let mut data = Map::new().with("track_key", &self.tag).with("track_value", self.value.clone());
        self.step.inspect(|step| data.insert("global_step", *step));
        // NVFlare drops, without a word, a metric whose meta holds plain strings.
        let meta = Map::new()
            .with(DATA_TYPE, Value::enum_member("nvflare.apis.analytix.AnalyticsDataType", &self.data_type))
            .with("tracker_key", Value::enum_member("nvflare.apis.analytix.LogWriterName", "TORCH_TB"));
        Dxo { kind: Dxo::ANALYTIC.into(), data, meta }
    }

    fn into_value(self) -> Value {
        vec![self.tag.into(), self.value, self.data_type.into(), self.step.into(), self.round.into(), self.time.into()]
            .into()
    }

    fn from_value(value: &Value) -> Option<Self> {
        let [tag, value, data_type, step, round, time, ..] = value.as_list()? else { return None };
        Some(Self {
            tag: tag.as_str()?.into(),
            value: value.clone(),
            data_type: data_type.as_str()?.into(),
            step: step.as_u64(),
            round: round.as_u64(),
            time: time.as_f64()?,
        })
    }
}

/// Metrics that travel together, in the order they were logged.
#[derive(Debug, Clone, PartialEq, Default)]
pub struct MetricBatch {
    /// The metrics.
    pub metrics: Vec<Metric>,
    /// How many were dropped from a full queue since the batch before.
    pub dropped: u64,
}

impl MetricBatch {
    /// The topic of its pipe message.
    pub const TOPIC: &str = "metrics";

    pub(crate) fn into_message(self) -> Message {
        Message::new(Self::TOPIC, self)
    }
}

impl From<MetricBatch> for Value {
    fn from(batch: MetricBatch) -> Self {
        let metrics: Value = batch.metrics.into_iter().map(Metric::into_value).collect();
        Map::new().with("metrics", metrics).with("dropped", batch.dropped).into()
    }
}

impl TryFrom<&Value> for MetricBatch {
    type Error = Error;

    fn try_from(value: &Value) -> Result<Self, Error> {
        let read = || {
            let map = value.as_map()?;
            let metrics = map.list("metrics").iter().map(Metric::from_value).collect::<Option<_>>()?;
            Some(Self { metrics, dropped: map.u64("dropped")? })
        };
        read().ok_or_else(|| Error::Malformed("it is not a batch of metrics".into()))
    }
}
