//! Measures the least CPU time that replication could take: what the kernel alone spends on a chain of three replicas,
//! each of which receives a batch, writes it to a file and passes it on with sendfile.

use std::io::{Read, Write, copy, sink};
use std::net::{TcpListener, TcpStream};
use std::thread::scope;

use anyhow::{Result, anyhow};

use super::memory::touch_free_memory;
use crate::usage::thread_cpu_seconds;

const BATCH_BYTES: usize = 1 << 20;
const BATCHES: usize = 1000;

pub fn cpu_seconds_per_gigabyte() -> Result<f64> {
    touch_free_memory();
    let (mut producer, mut upstream) = connection()?;
    scope(|threads| {
        let mut replicas = Vec::new();
        for _ in 0..3 {
            let (downstream, next) = connection()?;
            let upstream = std::mem::replace(&mut upstream, next);
            replicas.push(threads.spawn(move || replicate(upstream, &downstream)));
        }
        threads.spawn(move || copy(&mut upstream, &mut sink()));
        let batch = vec![1; BATCH_BYTES];
        for _ in 0..BATCHES {
            producer.write_all(&batch)?;
        }
        let cpu_seconds =
            replicas.into_iter().map(|replica| replica.join().map_err(|_| anyhow!("a thread has panicked"))?);
        Ok(cpu_seconds.sum::<Result<f64>>()? * 1e9 / (BATCHES * BATCH_BYTES) as f64)
    })
}

/// Acts as one replica, and returns the CPU time that its thread has used, in seconds.
fn replicate(mut upstream: TcpStream, downstream: &TcpStream) -> Result<f64> {
    let mut log = tempfile::tempfile()?;
    let mut batch = vec![0; BATCH_BYTES];
    let mut sent = 0;
    for count in 1..=BATCHES {
        upstream.read_exact(&mut batch)?;
        log.write_all(&batch)?;
        while let unsent @ 1.. = count * BATCH_BYTES - sent as usize {
            rustix::fs::sendfile(downstream, &log, Some(&mut sent), unsent)?;
        }
    }
    thread_cpu_seconds()
}

/// Both ends of a new TCP connection over loopback.
fn connection() -> Result<(TcpStream, TcpStream)> {
    let listener = TcpListener::bind("127.0.0.1:0")?;
    Ok((TcpStream::connect(listener.local_addr()?)?, listener.accept()?.0))
}
