//! Where a request goes, and when it is given up.

use std::sync::Arc;
use std::time::Duration;

use fedferry_net::{Body, Cell, Encoding, Fault, Message, Security};
use tokio::sync::Notify;

use crate::{PATIENCE, any_port, dial, echo, echoing};

async fn pair() -> (Cell, Cell) {
    let server = echoing(Cell::builder("server"));
    let site = dial(
        "site-1",
        &server.listen(&any_port(), &Security::Clear).await.unwrap(),
    )
    .await;
    (server, site)
}

/// Moves the clock on a second at a time, with a real round trip after each so that the sockets keep up.
async fn step_clock(seconds: u32, site: &Cell) {
    for _ in 0..seconds {
        tokio::time::pause();
        tokio::time::advance(Duration::from_secs(1)).await;
        tokio::time::resume();
        echo(site, "server", "task", 1).await.unwrap();
    }
}

#[tokio::test]
async fn messages_are_forwarded_only_by_cells_that_choose_to() {
    let server = echoing(Cell::builder("server"));
    let url = server.listen(&any_port(), &Security::Clear).await.unwrap();
    let _job = server.child("job").unwrap();
    let (site, _other) = (
        echoing(Cell::builder("site-1").forward()),
        dial("site-2", &url).await,
    );
    site.connect(&url, &Security::Clear, None).await.unwrap();
    let worker = dial(
        "site-1.job",
        &site.listen(&any_port(), &Security::Clear).await.unwrap(),
    )
    .await;
    for (channel, size) in [("task", 10), ("peer", 20 << 20)] {
        echo(&worker, "server", channel, size).await.unwrap();
        echo(&server, "site-1.job", channel, size).await.unwrap();
        let error = echo(&site, "site-2", channel, size).await.unwrap_err();
        assert!(
            error.to_string().contains("server cannot reach site-2") && error.is_transient(),
            "{error}"
        );
    }
    let error = echo(&worker, "server.job", "peer", 1).await.unwrap_err();
    assert_eq!(
        error.to_string(),
        "server.job refused: server.job has no handler for peer/echo"
    );
}

#[tokio::test]
async fn each_end_learns_why_the_other_gave_up() {
    let (server, site) = pair().await;
    server.handle("peer", "full", |_| async {
        Err(Fault::new("the disk is full"))
    });
    server.handle("peer", "panic", |_| async { panic!("on purpose") });
    for (topic, size, words) in [
        ("full", 1, "disk is full"),
        ("full", 40 << 20, "disk is full"),
        ("panic", 1, "panicked"),
    ] {
        let error = site
            .request(
                "server",
                "peer",
                topic,
                Body::bytes(vec![0; size]).into(),
                PATIENCE,
            )
            .await
            .unwrap_err();
        assert!(error.to_string().contains(words), "{error}");
    }

    server.handle("peer", "cut", |_| async {
        let (writer, body) = Body::pipe(Encoding::Bytes, None);
        tokio::spawn(async move {
            for _ in 0..40 {
                assert!(writer.write(vec![0; 1 << 20].into()).await);
            }
            writer.finish(Err("the file shrank".into())).await;
        });
        Ok(body.into())
    });
    let reply = site
        .request("server", "peer", "cut", Message::default(), PATIENCE)
        .await
        .unwrap();
    assert_eq!(
        reply.body.into_bytes().await.unwrap_err().to_string(),
        "server gave up: the file shrank"
    );
}

#[tokio::test]
async fn slow_work_outlasts_any_patience_but_silence_does_not() {
    let (server, site) = pair().await;
    let release = Arc::new(Notify::new());
    let released = release.clone();
    server.handle("peer", "slow", move |_| {
        let released = released.clone();
        async move {
            released.notified().await;
            Ok(Message::new("done"))
        }
    });
    let slow = site.request("server", "peer", "slow", Message::default(), PATIENCE);
    let (reply, ()) = tokio::join!(slow, async {
        step_clock(10 * 30, &site).await;
        release.notify_one();
    });
    assert_eq!(
        reply.unwrap().body.value().await.unwrap().as_str(),
        Some("done")
    );

    let (writer, body) = Body::pipe(Encoding::Bytes, None);
    assert!(writer.write(vec![0; 1 << 20].into()).await);
    let (stalled, ()) = tokio::join!(
        site.request("server", "peer", "echo", body.into(), PATIENCE),
        step_clock(70, &site)
    );
    assert!(
        stalled
            .unwrap_err()
            .to_string()
            .contains("no progress for 60s, the idle limit, after 1048576 bytes")
    );
}
