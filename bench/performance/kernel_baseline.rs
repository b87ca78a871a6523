//! What the kernel alone spends on three replicas and a consumer: three times a receive, a write and a sendfile.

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
        (0..BATCHES).try_for_each(|_| producer.write_all(&batch))?;
        let spent = replicas.into_iter().map(|replica| replica.join().map_err(|_| anyhow!("a thread has panicked"))?);
        Ok(spent.sum::<Result<f64>>()? * 1e9 / (BATCHES * BATCH_BYTES) as f64)
    })
}

/// Returns its CPU time.
fn replicate(mut upstream: TcpStream, downstream: &TcpStream) -> Result<f64> {
    let (mut log, mut batch, mut sent) = (tempfile::tempfile()?, vec![0; BATCH_BYTES], 0);
    for count in 1..=BATCHES {
        upstream.read_exact(&mut batch)?;
        log.write_all(&batch)?;
        while let left @ 1.. = count * BATCH_BYTES - sent as usize {
            rustix::fs::sendfile(downstream, &log, Some(&mut sent), left)?;
        }
    }
    thread_cpu_seconds()
}

fn connection() -> Result<(TcpStream, TcpStream)> {
    let listener = TcpListener::bind("127.0.0.1:0")?;
    Ok((TcpStream::connect(listener.local_addr()?)?, listener.accept()?.0))
}
