//! A TCP relay that can be cut, and can hold back what is past a count of bytes.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Condvar, Mutex};
use std::thread;

use crate::harness::{Place, until};

pub(crate) struct Relay {
    pub(crate) port: u16,
    shared: Arc<(Mutex<State>, Condvar)>,
}

#[derive(Default)]
struct State {
    sockets: Vec<TcpStream>,
    /// Bytes in both directions.
    carried: u64,
    hold_at: Option<u64>,
    is_closed: bool,
}

impl Relay {
    pub(crate) fn to(target: u16) -> Self {
        let (listener, shared) = (
            TcpListener::bind("127.0.0.1:0").unwrap(),
            Arc::<(Mutex<State>, Condvar)>::default(),
        );
        let relay = Self {
            port: listener.local_addr().unwrap().port(),
            shared: shared.clone(),
        };
        thread::spawn(move || {
            for near in listener
                .incoming()
                .flatten()
                .take_while(|_| !shared.0.lock().unwrap().is_closed)
            {
                let Ok(far) = TcpStream::connect(("127.0.0.1", target)) else {
                    continue;
                };
                for (from, to) in [(&near, &far), (&far, &near)] {
                    let ([from, to, kept], shared) = (
                        [from, to, to].map(|it| it.try_clone().unwrap()),
                        shared.clone(),
                    );
                    to.set_nodelay(true).unwrap();
                    shared.0.lock().unwrap().sockets.push(kept);
                    thread::spawn(move || carry(from, to, &shared));
                }
            }
        });
        relay
    }

    /// One through which the site's kit now leads to its server's port.
    pub(crate) fn for_site(place: &Place, site: &str, port: u16) -> Self {
        let relay = Self::to(port);
        place.edit(
            &format!("kits/{site}/startup/fed_client.json"),
            &format!(":{port}"),
            &format!(":{}", relay.port),
        );
        relay
    }

    pub(crate) fn carried(&self) -> u64 {
        self.shared.0.lock().unwrap().carried
    }

    /// Lets through that many bytes in all, and returns once they have gone by. A cut ends the hold.
    pub(crate) fn hold_at(&self, bytes: u64, start: impl FnOnce()) {
        self.allow(bytes);
        start();
        until("the relay holds", || self.carried() >= bytes);
    }

    /// Likewise, without waiting.
    pub(crate) fn allow(&self, bytes: u64) {
        self.shared.0.lock().unwrap().hold_at = Some(bytes);
        self.shared.1.notify_all();
    }

    /// Ends the hold, and leaves the connections alone.
    pub(crate) fn release(&self) {
        self.shared.0.lock().unwrap().hold_at = None;
        self.shared.1.notify_all();
    }

    pub(crate) fn cut(&self) {
        let mut state = self.shared.0.lock().unwrap();
        state
            .sockets
            .drain(..)
            .for_each(|socket| _ = socket.shutdown(Shutdown::Both));
        state.hold_at = None;
        self.shared.1.notify_all();
    }
}

fn carry(mut from: TcpStream, mut to: TcpStream, (state, released): &(Mutex<State>, Condvar)) {
    let mut buffer = vec![0; 1 << 16];
    while let Ok(len @ 1..) = from.read(&mut buffer) {
        let is_held = |state: &mut State| state.hold_at.is_some_and(|limit| state.carried >= limit);
        released
            .wait_while(state.lock().unwrap(), is_held)
            .unwrap()
            .carried += len as u64;
        if to.write_all(&buffer[..len]).is_err() {
            break;
        }
    }
    _ = to.shutdown(Shutdown::Both);
}

impl Drop for Relay {
    fn drop(&mut self) {
        self.shared.0.lock().unwrap().is_closed = true;
        self.cut();
        _ = TcpStream::connect(("127.0.0.1", self.port)); // wakes its listener
    }
}
