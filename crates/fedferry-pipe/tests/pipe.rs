//! One suite, which every kind of pipe passes.

use std::sync::mpsc::{Receiver, channel};
use std::thread;
use std::time::Duration;

use bytes::Bytes;
use fedferry_pipe::*;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestRunner};

const LONG: Duration = Duration::from_secs(30);
const MOMENT: Duration = Duration::from_millis(1);

type Pair = (Box<dyn Pipe>, Box<dyn Pipe>);

/// Runs `test` on each kind, with a way to make pipes. Their folder is too deep for a socket address.
fn on_every_kind(test: impl Fn(&dyn Fn() -> Pair)) {
    let folder = tempfile::Builder::new()
        .prefix(&"deep".repeat(40))
        .tempdir()
        .unwrap();
    let fresh = || tempfile::tempdir_in(&folder).unwrap().keep();
    test(&|| {
        let (near, far) = MemoryPipe::pair();
        (Box::new(near), Box::new(far))
    });
    test(&|| {
        let path = fresh().join("pipe");
        let listener = UnixListener::bind(&path).unwrap();
        (
            Box::new(UnixPipe::connect(&path).unwrap()),
            Box::new(listener.accept().unwrap()),
        )
    });
    test(&|| {
        let path = fresh();
        let [near, far] = [FolderPipe::create, FolderPipe::connect]
            .map(|open| open(&path).unwrap().poll_every(MOMENT));
        (Box::new(near), Box::new(far))
    });
}

fn handle(pipe: Box<dyn Pipe>, liveness: Liveness) -> (Handler, Receiver<Event>) {
    let (heard, events) = channel();
    (
        Handler::start(pipe, liveness, move |event| _ = heard.send(event)),
        events,
    )
}

fn message(events: &Receiver<Event>) -> Message {
    match events.recv_timeout(LONG).unwrap() {
        Event::Message(message) => message,
        other => panic!("{other:?}"),
    }
}

#[test]
fn any_messages_cross_in_order_and_outlive_their_sender() {
    let one = (
        ".{0,5}",
        ".{0,5}",
        prop_oneof![9 => 0..99usize, 1 => 0..300_000usize],
        any::<(Option<u64>, Option<u64>)>(),
    );
    let one = one.prop_map(|(channel, topic, len, ids)| {
        let mut message = Message::new(&topic, Bytes::from(vec![len as u8; len])).on(&channel);
        (message.id, message.reply_to) = ids;
        message
    });
    on_every_kind(|pipes| {
        let config = Config {
            cases: 8,
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..Config::default()
        };
        let check = |messages: Vec<Message>| {
            let ((near, far), sent) = (pipes(), messages.clone());
            thread::spawn(move || {
                sent.into_iter()
                    .for_each(|message| near.send(message).unwrap())
            });
            prop_assert!(
                messages
                    .into_iter()
                    .all(|message| far.receive(LONG).unwrap() == message)
            );
            prop_assert!(
                far.receive(LONG)
                    .unwrap_err()
                    .to_string()
                    .contains("closed the pipe")
            );
            Ok(())
        };
        TestRunner::new(config)
            .run(&prop::collection::vec(one.clone(), 0..150), check)
            .unwrap();
    });
}

#[test]
fn a_close_wakes_whoever_waits_and_a_huge_message_is_refused() {
    on_every_kind(|pipes| {
        let (near, _far) = pipes();
        let huge = near.send(Message::new("image", Bytes::from(vec![0; 65 << 20])));
        assert!(huge.unwrap_err().to_string().contains("past the limit"));
        thread::scope(|scope| {
            let receiving = scope.spawn(|| near.receive(Duration::MAX));
            let sending = scope
                .spawn(|| (0..1_000_000).try_for_each(|_| near.send(Message::new("unread", ()))));
            near.close();
            assert!(matches!(
                (receiving.join(), sending.join()),
                (Ok(Err(Error::Gone(_))), Ok(Err(Error::Gone(_))))
            ));
        });
    });
}

#[test]
fn each_request_gets_its_own_reply_or_the_reason_why_not() {
    on_every_kind(|pipes| {
        let (near, far) = pipes();
        let ((asker, unasked), (answerer, events)) = (
            handle(near, Liveness::default()),
            handle(far, Liveness::default()),
        );
        assert!(matches!(
            asker.request(Message::new("late", ()), MOMENT),
            Err(Error::TimedOut(_))
        ));
        answerer.send(message(&events).reply(())).unwrap();
        thread::scope(|scope| {
            let asker = &asker;
            let ask = |channel| {
                scope.spawn(move || asker.request(Message::new("which", ()).on(channel), LONG))
            };
            let [first, second] = ["a", "b"].map(ask);
            for request in [message(&events), message(&events)].iter().rev() {
                answerer.send(request.reply(&request.channel)).unwrap();
            }
            assert_eq!(
                [first, second].map(|reply| reply.join().unwrap().unwrap().data),
                ["a".into(), "b".into()]
            );

            let unanswered = ask("c");
            message(&events);
            answerer.abort("no").unwrap();
            assert!(
                unanswered
                    .join()
                    .unwrap()
                    .unwrap_err()
                    .to_string()
                    .contains("aborted: no")
            );
        });
        assert!(
            matches!(unasked.recv().unwrap(), Event::Broken(Error::Aborted(_)))
                && !asker.is_connected()
        );
    });
}

#[test]
fn a_task_its_metrics_and_its_result_cross_in_order() {
    on_every_kind(|pipes| {
        let (near, far) = pipes();
        let (trainer, (site, events)) = (
            Trainer::over(near, "site-1", "job"),
            handle(far, Liveness::default()),
        );
        assert!(matches!(
            trainer.next_task_within(MOMENT),
            Err(Error::TimedOut(_))
        ));
        let mut task = Task::default();
        (task.id, task.round, task.trainable) = ("t1".into(), 4, "/a b/é.safetensors".into());
        site.send((&task).into()).unwrap();
        assert_eq!(trainer.next_task().unwrap().as_ref(), Some(&task));

        (0..10_000).for_each(|step| trainer.add_scalar("loss", 0.5, step).unwrap());
        trainer.submit(&task, Outcome::difference(3.0)).unwrap();
        let (mut steps, mut messages) = (Vec::new(), 0);
        let result = loop {
            let message = message(&events);
            if message.topic == Outcome::TOPIC {
                break message.data;
            }
            let metrics = MetricBatch::try_from(&message.data).unwrap().metrics;
            steps.extend(
                metrics
                    .iter()
                    .map(|metric| (metric.step.unwrap(), metric.round.unwrap())),
            );
            messages += 1;
        };
        assert!(steps.into_iter().eq((0..10_000).map(|step| (step, 4))) && messages < 5000);
        assert_eq!(
            Outcome::answering(&task, &result).unwrap(),
            Outcome::difference(3.0)
        );
        assert!(Outcome::answering(&Task::default(), &result).is_err());

        site.end().unwrap();
        assert_eq!(
            [trainer.next_task().unwrap(), trainer.next_task().unwrap()],
            [None, None]
        );
        trainer.add_scalar("final", 1.0, 0).unwrap();
        drop(trainer);
        assert_eq!(
            MetricBatch::try_from(&message(&events).data)
                .unwrap()
                .metrics[0]
                .tag,
            "final"
        );
        assert!(matches!(
            events.recv().unwrap(),
            Event::Broken(Error::Gone(_))
        ));
    });
}

#[test]
fn logging_never_blocks_and_every_drop_is_counted() {
    on_every_kind(|pipes| {
        let ((near, far), mut settings) = (pipes(), MetricsSettings::default());
        (settings.channel, settings.topic, settings.queue) =
            ("charts".into(), "points".into(), 100);
        let (handler, _events) = handle(near, Liveness::default());
        let (sender, sent) = (
            MetricsSender::with_settings(&handler, settings.clone()),
            200_000,
        );
        (0..sent).for_each(|step| {
            sender
                .add("loss", 0.5, DataType::Scalar, Some(step))
                .unwrap()
        }); // nobody reads
        assert!(sender.dropped() > 0);

        let ((_site, events), mut receiver) = (
            handle(far, Liveness::default()),
            MetricsReceiver::new(settings),
        );
        assert!(sender.flush(LONG));
        while receiver.received() + receiver.dropped() < sent {
            let message = message(&events);
            assert!(
                receiver.hear("site-1", &message).unwrap()
                    && !MetricsReceiver::default().hear("", &message).unwrap()
            );
        }
        assert_eq!(
            (receiver.received() + receiver.dropped(), receiver.dropped()),
            (sent, sender.close(LONG))
        );
    });
}

#[test]
fn closing_keeps_its_deadline_whether_the_reader_is_gone_or_stuck() {
    on_every_kind(|pipes| {
        let image = Bytes::from(vec![0; 1 << 20]);
        for is_gone in [true, false] {
            let (near, far) = pipes();
            let ((handler, _events), _far) = (
                handle(near, Liveness::default()),
                Some(far).filter(|_| !is_gone),
            );
            let sender = MetricsSender::start(&handler);
            (0..200).for_each(|_| {
                sender
                    .add("scan", image.clone(), DataType::Image, None)
                    .unwrap()
            });
            let unsent = sender.close(if is_gone { Duration::MAX } else { MOMENT });
            assert!(unsent >= if is_gone { 200 } else { 200 - 64 });
        }
    });
}

#[test]
fn heartbeats_flow_unasked_and_silence_means_gone() {
    on_every_kind(|pipes| {
        let (near, far) = pipes();
        let (_handler, _events) = handle(near, Liveness::new(MOMENT, LONG));
        (0..3).for_each(|_| assert_eq!(far.receive(LONG).unwrap().topic, "_HEARTBEAT_"));

        let (near, _silent) = pipes();
        let (_handler, events) = handle(near, Liveness::new(LONG, MOMENT));
        let Event::Broken(error) = events.recv().unwrap() else {
            panic!()
        };
        assert_eq!(
            error.to_string(),
            "the other end of the pipe is gone: it was silent for 1ms"
        );
    });
}

#[test]
fn an_abort_reaches_the_trainer_with_its_reason() {
    on_every_kind(|pipes| {
        let (near, far) = pipes();
        let (trainer, (site, _events)) = (
            Trainer::over(near, "site-1", "job"),
            handle(far, Liveness::default()),
        );
        site.abort("the server asked").unwrap();
        assert_eq!(
            trainer.next_task().unwrap_err().to_string(),
            "the job was aborted: the server asked"
        );
    });
    assert!(matches!(Trainer::connect(), Err(Error::NotInJob)));
}
