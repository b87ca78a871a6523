//! Measures the delay proxy alone, to show what round trip it really adds and how much it can carry.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};

use crate::delay_proxy::DelayProxy;
use crate::figures::Better::{Higher, Lower};
use crate::figures::Figures;
use crate::samples::Samples;

const PINGS: usize = 50;
const BATCH_BYTES: usize = 1 << 20;
const BATCHES: usize = 1000;

pub fn measure(round_trip: Duration, figures: &mut Figures) -> Result<()> {
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let proxy = DelayProxy::start("127.0.0.1:0", &listener.local_addr()?.to_string(), round_trip)?;
    let mut near = TcpStream::connect(proxy.address())?;
    let mut far = listener.accept()?.0;

    let mut milliseconds = Samples::new(ping(&mut near, &mut far)?);
    for _ in 1..PINGS {
        milliseconds.add(ping(&mut near, &mut far)?);
    }
    figures.add("median round trip, ms", Lower, milliseconds.median());
    figures.add("one connection, MB/s", Higher, megabytes_a_second(near, far)?);
    Ok(())
}

/// Sends a byte there and back, and returns the time in milliseconds.
fn ping(near: &mut TcpStream, far: &mut TcpStream) -> Result<f64> {
    let began = Instant::now();
    let mut byte = [0];
    near.write_all(&byte)?;
    far.read_exact(&mut byte)?;
    far.write_all(&byte)?;
    near.read_exact(&mut byte)?;
    Ok(1e3 * began.elapsed().as_secs_f64())
}

fn megabytes_a_second(mut near: TcpStream, mut far: TcpStream) -> Result<f64> {
    let began = Instant::now();
    let sender = thread::spawn(move || -> Result<()> {
        let batch = vec![1; BATCH_BYTES];
        for _ in 0..BATCHES {
            near.write_all(&batch)?;
        }
        Ok(())
    });
    let mut batch = vec![0; BATCH_BYTES];
    for _ in 0..BATCHES {
        far.read_exact(&mut batch)?;
    }
    sender.join().map_err(|_| anyhow!("a thread has panicked"))??;
    Ok((BATCHES * BATCH_BYTES) as f64 / 1e6 / began.elapsed().as_secs_f64())
}
