//! Who gets in, and in whose name a cell may speak.

use fedferry_core::{Frame, FrameKind, Map, msgpack};
use fedferry_net::{Body, Cell, Error, Message, Security, Stage};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::{Authority, PATIENCE, any_port, dial, echo, echoing, on_every_scheme};

#[tokio::test]
async fn only_the_right_certificate_gets_in_and_a_refusal_says_why() {
    let (ours, theirs) = (Authority::new(), Authority::new());
    let [listening, good, other] =
        ["fl.example.org", "site-1", "site-2"].map(|name| ours.trusting(ours.issue(name, 4000)));
    let bad = [
        (
            other.clone(),
            r#"must have a certificate for "site-1", not for "site-2""#,
        ),
        (
            ours.trusting(theirs.issue("site-1", 4000)),
            "does not trust our certificate",
        ),
        (
            theirs.trusting(ours.issue("site-1", 4000)),
            "not issued by this federation's root",
        ),
        (ours.trusting(ours.issue("site-1", 2000)), "expired"),
        (Security::Clear, "the greeting failed"),
    ];
    for address in on_every_scheme() {
        let server = echoing(Cell::builder("server"));
        let url = server.listen(&address, &listening).await.unwrap();
        let site = Cell::builder("site-1").build().unwrap();
        for (security, words) in &bad {
            let error = site
                .connect(&url, security, Some("server"))
                .await
                .unwrap_err()
                .to_string();
            assert!(
                error.contains(words) && error.contains(&url.to_string()),
                "{error}"
            );
            assert!(!server.is_connected("site-1"));
        }
        site.connect(&url, &good, Some("server")).await.unwrap();
        echo(&site, "server", "peer", 20 << 20).await.unwrap();
        echo(&site, "server", "task", 20 << 20).await.unwrap();

        let impostor = Cell::builder("server").build().unwrap();
        let url = impostor.listen(&address, &other).await.unwrap();
        let error = site.connect(&url, &good, Some("server")).await.unwrap_err();
        assert!(
            matches!(
                error,
                Error::Connect {
                    stage: Stage::Identity,
                    ..
                }
            ),
            "{error}"
        );
    }
}

#[tokio::test]
async fn with_one_way_tls_the_listener_must_be_the_cell_or_the_host() {
    let (ours, theirs) = (Authority::new(), Authority::new());
    let dialing = Security::OneWay(ours.trust(theirs.issue("anyone", 4000)));
    for (name, accepted) in [
        ("fl.example.org", true),
        ("localhost", true),
        ("site-2", false),
    ] {
        let server = echoing(Cell::builder("server"));
        let url = server
            .listen(
                &on_every_scheme()[1],
                &Security::OneWay(ours.trust(ours.issue(name, 4000))),
            )
            .await
            .unwrap();
        let outcome = Cell::builder("site-1")
            .build()
            .unwrap()
            .connect(&url, &dialing, Some("server"))
            .await;
        assert_eq!(outcome.is_ok(), accepted, "{name}: {outcome:?}");
    }
}

#[tokio::test]
async fn a_secure_message_is_only_for_the_holder_of_the_right_certificate() {
    let authority = Authority::new();
    let server = Cell::builder("server").forward().build().unwrap();
    let url = server.listen(&any_port(), &Security::Clear).await.unwrap();
    let mut cells = Vec::new();
    for (name, certified) in [
        ("site-1", Some("site-1")),
        ("site-2", Some("site-2")),
        ("site-3", Some("site-2")),
        ("site-4", None),
    ] {
        let trust = certified.map(|name| authority.trust(authority.issue(name, 4000)));
        cells.push(echoing(
            trust
                .into_iter()
                .fold(Cell::builder(name), |builder, trust| {
                    builder.secure_messages(trust)
                }),
        ));
        cells
            .last()
            .unwrap()
            .connect(&url, &Security::Clear, None)
            .await
            .unwrap();
    }
    for channel in ["task", "peer"] {
        let ask = |to| {
            cells[0].request(
                to,
                channel,
                "echo",
                Message::from(Body::bytes("hello")).secure(),
                PATIENCE,
            )
        };
        assert_eq!(
            ask("site-2")
                .await
                .unwrap()
                .body
                .into_bytes()
                .await
                .unwrap(),
            "hello"
        );
        assert!(
            ask("site-3")
                .await
                .unwrap_err()
                .to_string()
                .contains(r#"for "site-3", not for "site-2""#)
        );
        assert!(
            ask("site-4")
                .await
                .unwrap_err()
                .to_string()
                .contains("site-4 has no key for secure messages")
        );
    }
}

#[tokio::test]
async fn a_cell_that_speaks_in_another_name_loses_its_link() {
    let server = echoing(Cell::builder("server"));
    let url = server.listen(&any_port(), &Security::Clear).await.unwrap();
    let mut socket = TcpStream::connect(url.target()).await.unwrap();
    let hello = msgpack::encode(&Map::new().with("endpoint_name", "site-1").into()).unwrap();
    let forged = Map::new()
        .with("cn__origin", "site-2")
        .with("cn__destination", "server")
        .with("cn__msg_type", "req");
    for (kind, headers) in [(FrameKind::Hello, Map::new()), (FrameKind::Data, forged)] {
        let frame = Frame::new(kind, headers, hello.clone().into());
        socket
            .write_all(&[frame.encode_head(1).unwrap(), hello.clone()].concat())
            .await
            .unwrap();
    }
    let mut answer = Vec::new();
    socket.read_to_end(&mut answer).await.unwrap();
    assert_eq!(Frame::decode(answer.into()).unwrap().kind, FrameKind::Ready);
}

#[tokio::test]
async fn a_guard_turns_back_what_lacks_credentials() {
    let check = |arrival: &fedferry_net::Arrival| {
        arrival
            .headers
            .get("token")
            .map(drop)
            .ok_or("no token".to_owned())
    };
    let server = echoing(Cell::builder("server").guard(check));
    let site = dial(
        "site-1",
        &server.listen(&any_port(), &Security::Clear).await.unwrap(),
    )
    .await;
    for channel in ["task", "peer"] {
        assert_eq!(
            echo(&site, "server", channel, 1)
                .await
                .unwrap_err()
                .to_string(),
            "server refused: no token"
        );
    }
    site.set_credentials(Map::new().with("token", "t"));
    echo(&site, "server", "peer", 20 << 20).await.unwrap();
}

#[tokio::test]
async fn a_certificate_that_is_not_valid_yet_points_to_the_clock_that_says_so() {
    let ours = Authority::new();
    let security = |name, since| ours.trusting(ours.issue_for(name, since..4000));
    for (of_server, of_site, words) in [
        (3000, 2000, "not valid yet; check this machine's clock"),
        (2000, 3000, "check its clock"),
    ] {
        let server = Cell::builder("server").build().unwrap();
        let listening = security("fl.example.org", of_server);
        let url = server.listen(&any_port(), &listening).await.unwrap();
        let site = Cell::builder("site-1").build().unwrap();
        let dialing = security("site-1", of_site);
        let error = site.connect(&url, &dialing, Some("server")).await;
        let error = error.unwrap_err().to_string();
        assert!(error.contains(words), "{error}");
    }
}
