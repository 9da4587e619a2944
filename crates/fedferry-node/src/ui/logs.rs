//! Log lines, as text or JSON. They are formatted here because their field names and escaping are promised to users, and
//! tracing-subscriber's own formats have others.

use std::collections::BTreeMap;
use std::fmt::{Debug, Write};
use std::sync::{Arc, OnceLock};
use std::time::SystemTime;

use anyhow::Result;
use fedferry_coordinator::JobLogs;
use fedferry_job::support::printable;
use serde_json::json;
use tracing::field::{Field, Visit};
use tracing::span::{Attributes, Id};
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};
use tracing_subscriber::registry::LookupSpan;
use tracing_subscriber::util::SubscriberInitExt;
use tracing_subscriber::{Registry, reload};

use super::terminal::{self, LogFormat, format};

/// Of a job's name in a line of text.
const NAME_SHOWN: usize = 40;

/// The process's log.
#[derive(Clone)]
pub(crate) struct Log {
    filter: reload::Handle<Targets, Registry>,
    first_level: Level,
    job_logs: Arc<OnceLock<JobLogs>>,
}

impl Log {
    pub(crate) fn start(format: LogFormat, level: Level) -> Self {
        terminal::set_format(format);
        let (layer, filter) = reload::Layer::new(ours_from(level));
        let log = Self {
            filter,
            first_level: level,
            job_logs: Arc::default(),
        };
        tracing_subscriber::registry()
            .with(layer)
            .with(log.clone())
            .init();
        log
    }

    /// From now on each job has a copy of the lines about it, down to the level `info` whatever the process prints.
    pub(crate) fn copy_jobs_to(&self, logs: JobLogs) -> Result<()> {
        self.job_logs.get_or_init(|| logs);
        Ok(self
            .filter
            .reload(ours_from(self.first_level.max(Level::INFO)))?)
    }

    pub(crate) fn set_level(&self, level: &str) -> Result<()> {
        Ok(self.filter.reload(ours_from(parse_level(level)?))?)
    }

    /// The flags that make another process log in the same way.
    pub(crate) fn flags(&self) -> [String; 2] {
        let format = match format() {
            LogFormat::Json => "json",
            LogFormat::Text => "text",
        };
        [
            format!("--log-format={format}"),
            format!("--log-level={}", name(self.first_level)),
        ]
    }
}

fn ours_from(level: Level) -> Targets {
    Targets::new().with_target("fedferry", level)
}

/// Also takes the levels and modes of NVFlare's logs.
pub(crate) fn parse_level(name: &str) -> Result<Level> {
    Ok(match name.trim().to_lowercase().as_str() {
        "debug" | "verbose" | "notset" | "0" | "10" => Level::DEBUG,
        "info" | "full" | "concise" | "msg_only" | "reload" | "20" => Level::INFO,
        "warning" | "warn" | "30" => Level::WARN,
        "error" | "critical" | "40" | "50" => Level::ERROR,
        _ => anyhow::bail!("{name:?} is not a log level; use debug, info, warning or error"),
    })
}

fn name(level: Level) -> &'static str {
    match level {
        Level::ERROR => "error",
        Level::WARN => "warning",
        Level::INFO => "info",
        _ => "debug",
    }
}

/// Those of an event or a span, each as text.
#[derive(Clone, Default)]
struct Fields(BTreeMap<&'static str, String>);

impl Visit for Fields {
    fn record_str(&mut self, field: &Field, value: &str) {
        self.0.insert(field.name(), value.into());
    }

    fn record_debug(&mut self, field: &Field, value: &dyn Debug) {
        self.0.insert(field.name(), format!("{value:?}"));
    }
}

struct Line {
    time: SystemTime,
    level: Level,
    /// The `id` and the `name` of its job, if it has one.
    job: Option<Fields>,
    /// Whether its text has that id too, since a standing server's jobs may share a name.
    shows_id: bool,
    fields: Fields,
}

impl Line {
    fn copy_to(&self, logs: &JobLogs) {
        if let Some(id) = self.job.as_ref().and_then(|job| job.0.get("id"))
            && let Some(message) = self.fields.0.get("message")
            && self.level <= Level::INFO
        {
            logs.append(id, self.level < Level::INFO, message);
        }
    }

    fn to_json(&self) -> String {
        let mut line = json!(self.fields.0);
        line["time"] = humantime::format_rfc3339_millis(self.time)
            .to_string()
            .into();
        line["level"] = name(self.level).into();
        if let Some(Fields(job)) = &self.job {
            line["job"] = json!(job.get("id"));
            line["job_name"] = json!(job.get("name"));
        }
        format!("{line}\n")
    }

    fn into_text(mut self) -> String {
        let mut text = String::new();
        if let Some(job) = self.job.as_ref().and_then(|job| job.0.get("name")) {
            let id = self
                .job
                .as_ref()
                .and_then(|job| job.0.get("id"))
                .filter(|_| self.shows_id);
            let id = id.map_or(String::new(), |id| format!("{id} "));
            _ = write!(text, "[{id}{job:.NAME_SHOWN$}] "); // a string takes any text
        }
        if self.level != Level::INFO {
            _ = write!(text, "{}: ", name(self.level));
        }
        text += &self.fields.0.remove("message").unwrap_or_default();
        for (key, value) in &self.fields.0 {
            _ = write!(text, " {key}={value}");
        }
        // Further lines are indented, so that quoted text cannot pass for a log line.
        let lines: Vec<_> = text.lines().map(printable).collect();
        let time = humantime::format_rfc3339_seconds(self.time);
        format!("{time}  {}\n", lines.join("\n           "))
    }
}

impl<S: Subscriber + for<'a> LookupSpan<'a>> Layer<S> for Log {
    fn on_new_span(&self, attributes: &Attributes<'_>, id: &Id, context: Context<'_, S>) {
        let mut fields = Fields::default();
        attributes.record(&mut fields);
        if let Some(span) = context.span(id) {
            span.extensions_mut().insert(fields);
        }
    }

    fn on_event(&self, event: &Event<'_>, context: Context<'_, S>) {
        let span = context.event_span(event);
        let mut line = Line {
            time: SystemTime::now(),
            level: *event.metadata().level(),
            job: span.and_then(|span| span.extensions().get().cloned()),
            shows_id: false,
            fields: Fields::default(),
        };
        event.record(&mut line.fields);
        // A line that is passed on from a server keeps its own time.
        let logged_at = line.fields.0.remove("logged_at");
        if let Some(time) = logged_at.and_then(|text| humantime::parse_rfc3339(&text).ok()) {
            line.time = time;
        }
        if let Some(logs) = self.job_logs.get() {
            line.copy_to(logs);
            if line.level > self.first_level {
                return;
            }
            line.shows_id = true;
        }
        terminal::write(&match format() {
            LogFormat::Json => line.to_json(),
            LogFormat::Text => line.into_text(),
        });
    }
}
