//! A loopback relay with the rate and delay of a real link. All its connections share the rate of each direction.

use std::io::{Read, Write, stdin};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Mutex, mpsc};
use std::thread::{sleep, spawn};
use std::time::{Duration, Instant};

use anyhow::Result;
use serde_json::{Value as Json, json};

/// How far ahead of the link's rate a direction reads, as a router's queue does.
const QUEUE: Duration = Duration::from_millis(10);

/// When the direction is next free, and the bytes that it has carried.
type Direction = Arc<Mutex<(Instant, u64)>>;

/// Prints its port, and for each line that it reads, the bytes carried so far in each direction.
/// `delay` is for a round trip.
pub(crate) fn run(target: u16, mbit: u32, delay: Duration) -> Result<Json> {
    let listener = TcpListener::bind("127.0.0.1:0")?;
    println!("{}", listener.local_addr()?.port());
    let directions = [(); 2].map(|()| Arc::new(Mutex::new((Instant::now(), 0))));
    let [up, down] = directions.clone();
    spawn(move || {
        for near in listener.incoming().flatten() {
            let Ok(far) = TcpStream::connect(("127.0.0.1", target)) else {
                continue;
            };
            let (near, far) = (Arc::new(near), Arc::new(far));
            carry(near.clone(), far.clone(), up.clone(), mbit, delay / 2);
            carry(far, near, down.clone(), mbit, delay / 2);
        }
    });
    for _ in stdin().lines() {
        let [up, down] = directions
            .each_ref()
            .map(|it| it.lock().expect("no holder panics").1);
        println!("{up} {down}");
    }
    Ok(json!({}))
}

fn carry(
    from: Arc<TcpStream>,
    to: Arc<TcpStream>,
    direction: Direction,
    mbit: u32,
    delay: Duration,
) {
    let (sent, flying) = mpsc::sync_channel::<(Instant, Vec<u8>)>(256);
    spawn(move || {
        let mut buffer = vec![0; 64 << 10];
        while let Ok(len @ 1..) = (&*from).read(&mut buffer) {
            let mut state = direction.lock().expect("no holder panics");
            let left = state.0.max(Instant::now()) + Duration::from_micros(8 * len as u64) / mbit;
            *state = (left, state.1 + len as u64);
            drop(state);
            if sent.send((left + delay, buffer[..len].to_vec())).is_err() {
                return;
            }
            sleep(left.saturating_duration_since(Instant::now() + QUEUE));
        }
    });
    spawn(move || {
        _ = to.set_nodelay(true).and_then(|()| {
            flying.iter().try_for_each(|(due, bytes)| {
                sleep(due.saturating_duration_since(Instant::now()));
                (&*to).write_all(&bytes)
            })
        });
        _ = to.shutdown(Shutdown::Write);
    });
}
