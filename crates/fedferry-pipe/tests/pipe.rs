//! A site's end and a trainer's end, on a real socket.

use std::sync::mpsc::{Receiver, channel};
use std::time::Duration;

use fedferry_pipe::*;

const LONG: Duration = Duration::from_secs(30);

/// In a folder that is too deep for a socket address.
fn listener() -> (tempfile::TempDir, std::path::PathBuf, UnixListener) {
    let folder = tempfile::Builder::new().prefix(&"deep".repeat(40)).tempdir().unwrap();
    let path = folder.path().join("pipe");
    let listener = UnixListener::bind(&path).unwrap();
    (folder, path, listener)
}

fn pipes() -> (UnixPipe, UnixPipe) {
    let (_folder, path, listener) = listener();
    (UnixPipe::connect(&path).unwrap(), listener.accept().unwrap())
}

fn handle(pipe: UnixPipe, liveness: Liveness) -> (Handler, Receiver<Event>) {
    let (heard, events) = channel();
    (Handler::start(pipe, liveness, move |event| _ = heard.send(event)), events)
}

fn message(events: &Receiver<Event>) -> Message {
    match events.recv_timeout(LONG).unwrap() {
        Event::Message(message) => message,
        other => panic!("{other:?}"),
    }
}

#[test]
fn a_task_its_metrics_and_its_result_cross_in_order() {
    let (_folder, path, listener) = listener();
    let trainer = Trainer::connect_to(&path, "site-1", "job").unwrap();
    let (site, events) = handle(listener.accept().unwrap(), Liveness::default());
    let mut task = Task::default();
    (task.id, task.round, task.model) = ("t1".into(), 4, "/a b/é.safetensors".into());
    site.send((&task).into()).unwrap();
    assert_eq!(trainer.next_task().unwrap().as_ref(), Some(&task));

    (0..10_000).for_each(|step| trainer.add_scalar("loss", 0.5, step));
    trainer.submit(&task, Outcome::difference(3.0)).unwrap();
    let mut steps = Vec::new();
    let result = loop {
        let message = message(&events);
        if message.topic == Outcome::TOPIC {
            break message.data;
        }
        let metrics = MetricBatch::try_from(&message.data).unwrap().metrics;
        steps.extend(metrics.iter().map(|metric| (metric.step.unwrap(), metric.round.unwrap())));
    };
    assert!(steps.into_iter().eq((0..10_000).map(|step| (step, 4))));
    assert_eq!(Outcome::answering(&task, &result).unwrap(), Outcome::difference(3.0));
    assert!(Outcome::answering(&Task::default(), &result).is_err());

    site.end().unwrap();
    assert_eq!([trainer.next_task().unwrap(), trainer.next_task().unwrap()], [None, None]);
    trainer.add_scalar("final", 1.0, 0);
    drop(trainer);
    assert_eq!(MetricBatch::try_from(&message(&events).data).unwrap().metrics[0].tag, "final");
    assert!(matches!(events.recv().unwrap(), Event::Broken(Error::Gone(_))));
}

#[test]
fn logging_never_blocks_and_every_drop_is_counted() {
    let (near, far) = pipes();
    let (handler, _events) = handle(near, Liveness::default());
    let sender = MetricsSender::start(&handler);
    let sent = 200_000;
    (0..sent).for_each(|step| sender.add(Metric::scalar("loss", 0.5, step))); // while nobody reads
    assert!(sender.dropped() > 0);

    let (_site, events) = handle(far, Liveness::default());
    assert!(sender.flush(LONG));
    let (mut received, mut dropped) = (0, 0);
    while received + dropped < sent {
        let batch = MetricBatch::try_from(&message(&events).data).unwrap();
        (received, dropped) = (received + batch.metrics.len() as u64, dropped + batch.dropped);
    }
    assert_eq!((received + dropped, dropped), (sent, sender.dropped()));
}

#[test]
fn heartbeats_flow_unasked_and_silence_means_gone() {
    let (near, far) = pipes();
    let (_handler, _events) = handle(near, Liveness { interval: Duration::from_millis(1), gone_after: LONG });
    (0..3).for_each(|_| assert_eq!(far.receive(LONG).unwrap().topic, "_HEARTBEAT_"));

    let (near, _silent) = pipes();
    let (_handler, events) = handle(near, Liveness { interval: LONG, gone_after: Duration::from_millis(1) });
    let Event::Broken(error) = events.recv().unwrap() else { panic!() };
    assert_eq!(error.to_string(), "the other end of the pipe is gone: it was silent for 1ms");
}

#[test]
fn an_abort_reaches_the_trainer_with_its_reason() {
    let (_folder, path, listener) = listener();
    let trainer = Trainer::connect_to(&path, "site-1", "job").unwrap();
    let (site, _events) = handle(listener.accept().unwrap(), Liveness::default());
    site.abort("the server asked").unwrap();
    assert_eq!(trainer.next_task().unwrap_err().to_string(), "the job was aborted: the server asked");
    assert!(matches!(Trainer::connect(), Err(Error::NotInJob)));
}
