//! How a link is made, and how it fails or ends.

use std::time::Duration;

use fedferry_net::{Cell, Error, Message, Proxy, Security, Stage, Url};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::Instant;

use crate::{Authority, PATIENCE, dial, echo, echoing, on_every_scheme};

#[tokio::test]
async fn a_wrong_scheme_or_an_oversized_frame_fails_at_once() {
    let mut settings = fedferry_net::Settings::default();
    settings.max_frame = 1 << 20;
    for address in on_every_scheme() {
        let server = echoing(Cell::builder("server").settings(settings));
        let url = server.listen(&address, &Security::Clear).await.unwrap();
        for mut other in on_every_scheme()
            .into_iter()
            .filter(|other| other.scheme != url.scheme)
        {
            other.port = url.port;
            let error = Cell::builder("site-1")
                .build()
                .unwrap()
                .connect(&other, &Security::Clear, None)
                .await
                .unwrap_err();
            assert!(
                error.to_string().contains("the same scheme"),
                "{url}: {error}"
            );
        }
        let told = dial("site-2", &url).await;
        let refusal = echo(&told, "server", "task", 2 << 20).await.unwrap_err();
        assert!(
            refusal
                .to_string()
                .contains("the limit `frame` of server, which is 1048576"),
            "{refusal}"
        );
        echo(&told, "server", "task", 1).await.unwrap();

        let site = dial("site-1", &hiding_the_frame_limit(&url).await).await;
        let (cause, sent) = tokio::join!(
            server.disconnected("site-1"),
            echo(&site, "server", "task", 2 << 20)
        );
        assert!(
            sent.is_err() && cause.to_string().contains("1048576"),
            "{cause}"
        );
    }
}

/// A relay to `url`, behind which a dialer knows as little of the listener's limit as NVFlare does.
async fn hiding_the_frame_limit(url: &Url) -> Url {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let mut relayed = url.clone();
    relayed.port = listener.local_addr().unwrap().port();
    let (mut from_far, mut to_far) = TcpStream::connect(url.target()).await.unwrap().into_split();
    tokio::spawn(async move {
        let (mut from_near, mut to_near) = listener.accept().await.unwrap().0.into_split();
        tokio::spawn(async move { tokio::io::copy(&mut from_near, &mut to_far).await });
        let mut buffer = vec![0; 1 << 16];
        while let Ok(len @ 1..) = from_far.read(&mut buffer).await {
            if let Some(at) = buffer[..len]
                .windows(9)
                .position(|bytes| bytes == b"max_frame")
            {
                buffer[at] = b'_';
            }
            _ = to_near.write_all(&buffer[..len]).await;
        }
    });
    relayed
}

/// A proxy that wants the login `ann:p@ss`, and passes on the first bytes that cross each tunnel.
async fn start_proxy() -> (u16, tokio::sync::mpsc::UnboundedReceiver<Vec<u8>>) {
    let (listener, (seen, firsts)) = (
        TcpListener::bind("127.0.0.1:0").await.unwrap(),
        tokio::sync::mpsc::unbounded_channel(),
    );
    let port = listener.local_addr().unwrap().port();
    tokio::spawn(async move {
        while let Ok((mut near, _)) = listener.accept().await {
            let mut request = String::new();
            while !request.ends_with("\r\n\r\n") {
                request.push(near.read_u8().await.unwrap().into());
            }
            if !request.contains("Proxy-Authorization: Basic YW5uOnBAc3M=\r\n") {
                near.write_all(b"HTTP/1.1 407 Who are you\r\n\r\n")
                    .await
                    .unwrap();
                continue;
            }
            let mut far = TcpStream::connect(request.split(' ').nth(1).unwrap())
                .await
                .unwrap();
            near.write_all(b"HTTP/1.1 200 OK\r\nVia: test\r\n\r\n")
                .await
                .unwrap();
            let mut first = vec![0; 4096];
            near.peek(&mut first).await.unwrap();
            seen.send(first).unwrap();
            tokio::spawn(async move { tokio::io::copy_bidirectional(&mut near, &mut far).await });
        }
    });
    (port, firsts)
}

#[tokio::test]
async fn links_go_through_a_proxy_and_name_their_host_in_tls() {
    let (authority, (port, mut firsts)) = (Authority::new(), start_proxy().await);
    let [listening, dialing] =
        ["fl.example.org", "site-1"].map(|name| authority.trusting(authority.issue(name, 4000)));
    let behind = |login: &str, exceptions| {
        let proxy = Proxy::new(&format!("http://{login}127.0.0.1:{port}"), exceptions).unwrap();
        Cell::builder("site-1").proxy(Some(proxy)).build().unwrap()
    };
    for address in on_every_scheme() {
        let server = echoing(Cell::builder("server"));
        let url = server.listen(&address, &listening).await.unwrap();
        let site = behind("ann:p%40ss@", "");
        site.connect(&url, &dialing, None).await.unwrap();
        echo(&site, "server", "peer", 3 << 20).await.unwrap();
        assert!(
            firsts
                .try_recv()
                .unwrap()
                .windows(9)
                .any(|bytes| bytes == b"localhost")
        );

        let error = behind("ann:wrong@", "")
            .connect(&url, &dialing, None)
            .await
            .unwrap_err()
            .to_string();
        assert!(
            error.contains(&format!("the proxy failed: 127.0.0.1:{port}: it wants"))
                && !error.contains("wrong"),
            "{error}"
        );
        behind("", "localhost")
            .connect(&url, &dialing, None)
            .await
            .unwrap();
    }
}

#[tokio::test]
async fn a_closed_port_and_a_silent_listener_name_their_stage() {
    let site = Cell::builder("site-1").build().unwrap();
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url: Url = format!("tcp://{}", listener.local_addr().unwrap())
        .parse()
        .unwrap();
    let (silent, _socket) = tokio::join!(site.connect(&url, &Security::Clear, None), async {
        let (mut socket, _) = listener.accept().await.unwrap();
        socket.read_u8().await.unwrap();
        tokio::time::pause();
        socket
    });
    tokio::time::resume();
    let expected = format!(
        "cannot connect to {url}: the greeting failed: nothing arrived for 60s, the idle limit"
    );
    assert_eq!(silent.unwrap_err().to_string(), expected);
    assert!(
        site.listen(&url, &Security::Clear)
            .await
            .unwrap_err()
            .to_string()
            .contains("the port is in use")
    );

    let closed = format!("tcp://127.0.0.1:{}", xtask::free_port())
        .parse()
        .unwrap();
    assert!(matches!(
        site.connect(&closed, &Security::Clear, None).await,
        Err(Error::Connect {
            stage: Stage::Tcp,
            ..
        })
    ));
}

#[tokio::test]
async fn a_dialer_comes_back_and_a_shutdown_keeps_its_deadline() {
    let url: Url = format!("tcp://127.0.0.1:{}", xtask::free_port())
        .parse()
        .unwrap();
    let site = Cell::builder("site-1").build().unwrap();
    site.keep_connected(&url, &Security::Clear, "server")
        .unwrap();
    for _ in 0..2 {
        let server = echoing(Cell::builder("server"));
        server.handle("peer", "stuck", |_| std::future::pending());
        server.listen(&url, &Security::Clear).await.unwrap();
        site.connected("server").await;
        let stuck = site.request("server", "peer", "stuck", Message::default(), PATIENCE);
        let (stuck, ()) = tokio::join!(stuck, async {
            echo(&site, "server", "peer", 1).await.unwrap();
            tokio::time::pause();
            let start = Instant::now();
            server.shutdown(Duration::from_secs(4)).await;
            assert!(start.elapsed() <= Duration::from_millis(4010));
            tokio::time::resume();
        });
        assert!(matches!(stuck, Err(Error::LinkLost { .. })), "{stuck:?}");
    }
}

#[test]
fn a_wrong_url_is_explained() {
    assert_eq!(
        "tcp://[::1]:80/".parse::<Url>().unwrap().to_string(),
        "tcp://[::1]:80"
    );
    for (url, words) in [
        ("host:80", "no scheme"),
        ("ftp://host:80", "ftp"),
        ("tcp://host", "no port"),
        ("tcp://:1", "host"),
        ("tcp://h:70000", "65535"),
    ] {
        assert!(
            url.parse::<Url>().unwrap_err().to_string().contains(words),
            "{url}"
        );
    }
}
