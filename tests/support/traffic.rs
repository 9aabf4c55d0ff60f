//! Streams in which every byte is checked against its position.

use std::io;
use std::sync::LazyLock;
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};
use tokio::sync::watch;
use tokio::task::JoinSet;

/// A prime, so that no loss or repeat of a buffer's size goes unseen.
const PERIOD: usize = 262_139;

/// One period, twice, so that any window of it is a slice.
static NOISE: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut noise = vec![0; PERIOD];
    fastrand::fill(&mut noise);
    noise.repeat(2)
});

pub(crate) fn noise(position: usize, length: usize) -> &'static [u8] {
    &NOISE[position % PERIOD..][..length.min(PERIOD)]
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Manner {
    Steady,
    /// The reader waits for the end before it reads anything.
    Stalled,
    /// The reader is slower than the writer, so bytes are always pending.
    Sluggish,
    /// The writer sends a little, and then its FIN.
    HalfClosed,
}

pub(crate) struct Traffic {
    stop: watch::Sender<bool>,
    streams: JoinSet<io::Result<usize>>,
}

impl Traffic {
    pub(crate) fn new() -> Self {
        Self { stop: watch::Sender::new(false), streams: JoinSet::new() }
    }

    /// `manners` are toward the backend, and toward the client.
    pub(crate) fn add(&mut self, (client, backend): (TcpStream, TcpStream), manners: [Manner; 2]) {
        let (client, backend) = (client.into_split(), backend.into_split());
        for (writer, reader, manner) in
            [(client.1, backend.0, manners[0]), (backend.1, client.0, manners[1])]
        {
            let (stop, start) = (self.stop.subscribe(), fastrand::usize(..PERIOD));
            self.streams.spawn(async move {
                let ends = tokio::try_join!(
                    pour(writer, start, manner, stop.clone()),
                    check(reader, start, manner, stop)
                )?;
                if ends.0 == ends.1 {
                    Ok(ends.0 - start)
                } else {
                    Err(io::Error::other(format!("cut short: {ends:?}")))
                }
            });
        }
    }

    /// Runs a check of the caller's own when the traffic ends.
    pub(crate) fn also(&mut self, check: impl Future<Output = ()> + Send + 'static) {
        let mut stop = self.stop.subscribe();
        self.streams.spawn(async move {
            let _ = stop.wait_for(|stop| *stop).await;
            check.await;
            Ok(0)
        });
    }

    /// Panics if any stream was closed or changed. Returns the bytes carried.
    pub(crate) async fn finish(self) -> usize {
        self.stop.send_replace(true);
        let streams = super::in_time("the end of the traffic", self.streams.join_all()).await;
        streams.into_iter().map(Result::unwrap).sum()
    }
}

async fn pour(
    mut writer: OwnedWriteHalf,
    mut at: usize,
    manner: Manner,
    stop: watch::Receiver<bool>,
) -> io::Result<usize> {
    loop {
        let most = if fastrand::u8(..8) == 0 { PERIOD } else { 500 };
        let bytes = noise(at, fastrand::usize(1..most));
        writer.write_all(bytes).await?;
        at += bytes.len();
        if manner == Manner::HalfClosed || *stop.borrow() {
            return writer.shutdown().await.map(|()| at);
        }
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
}

async fn check(
    mut reader: OwnedReadHalf,
    mut at: usize,
    manner: Manner,
    mut stop: watch::Receiver<bool>,
) -> io::Result<usize> {
    if manner == Manner::Stalled {
        let _ = stop.wait_for(|stop| *stop).await;
    }
    let mut buffer = vec![0; 64 * 1024];
    loop {
        let length = reader.read(&mut buffer).await?;
        if length == 0 {
            return Ok(at);
        }
        if buffer[..length] != *noise(at, length) {
            return Err(io::Error::other(format!("wrong bytes at {at}")));
        }
        at += length;
        if manner == Manner::Sluggish && !*stop.borrow() {
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
    }
}
