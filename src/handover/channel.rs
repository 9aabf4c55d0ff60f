//! Messages and descriptors over a Unix socket.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, Shutdown,
};
use tokio::io::Interest;
use tokio::net::UnixStream;
use tokio::time::timeout;

use super::message::{HEADER, Message};

/// The kernel allows 253 in one message.
pub(super) const MAX_DESCRIPTORS: usize = 128;

/// The limit on a message from a peer that has yet to prove itself, and from any successor.
pub(super) const SMALL: usize = 4096;

/// Holds a batch whose every pipe is full, with room for later releases to grow.
pub(super) const LARGE: usize = 128 << 20;

/// In characters. Even at four bytes each, a refusal is a small message.
const MAX_REASON: usize = 1000;

pub(super) struct Channel {
    stream: UnixStream,
    /// For each message, sent or received.
    pub(super) timeout: Duration,
    /// A frame is partly sent, so the peer would read anything more as the rest of it.
    is_mid_frame: bool,
    /// What has come of the next message, so that receiving can be cancelled and resumed.
    frame: Vec<u8>,
    filled: usize,
    descriptors: Vec<OwnedFd>,
}

impl Channel {
    /// Refuses a peer that runs as another user.
    pub(super) fn new(stream: UnixStream, timeout: Duration) -> Result<Self> {
        let theirs = stream.peer_cred()?.uid();
        let ours = rustix::process::geteuid().as_raw();
        ensure!(theirs == ours, "the peer runs as user {theirs}, and this process as {ours}");
        Ok(Self {
            stream,
            timeout,
            is_mid_frame: false,
            frame: vec![0; HEADER],
            filled: 0,
            descriptors: Vec::new(),
        })
    }

    /// `None` if the peer is in a process namespace that ours doesn't include.
    pub(super) fn peer_pid(&self) -> Option<u32> {
        let pid = self.stream.peer_cred().ok()?.pid()?;
        u32::try_from(pid).ok().filter(|pid| *pid != 0)
    }

    pub(super) fn into_stream(self) -> UnixStream {
        self.stream
    }

    pub(super) async fn send(
        &mut self,
        message: &Message,
        descriptors: &[BorrowedFd<'_>],
    ) -> Result<()> {
        ensure!(!self.is_mid_frame, "an earlier message was not sent whole");
        let frame = message.encode()?;
        self.is_mid_frame = true;
        let sending = async {
            let mut rest = &frame[..];
            let mut descriptors = descriptors;
            while !rest.is_empty() {
                let attempt = || send(&self.stream, rest, descriptors);
                rest = &rest[self.stream.async_io(Interest::WRITABLE, attempt).await?..];
                descriptors = &[];
            }
            io::Result::Ok(())
        };
        let sent = timeout(self.timeout, sending).await.context("the peer stopped reading")?;
        if sent.is_err() {
            return Err(self.reason_for_leaving().await);
        }
        self.is_mid_frame = false;
        Ok(())
    }

    /// Sends a message, and returns once the peer has acknowledged it.
    pub(super) async fn commit(
        &mut self,
        message: &Message,
        descriptors: &[BorrowedFd<'_>],
    ) -> Result<()> {
        self.send(message, descriptors).await?;
        match self.expect(SMALL).await? {
            (Message::Ack, _) => Ok(()),
            _ => bail!("the peer sent something other than an acknowledgement"),
        }
    }

    /// Waits for a small message with no timeout. `None` once the peer has gone. It is safe to cancel.
    pub(super) async fn wait(&mut self) -> Option<Message> {
        self.next(SMALL).await.ok()?.map(|(message, _)| message)
    }

    /// `None` if the peer has closed between messages.
    pub(super) async fn receive(
        &mut self,
        limit: usize,
    ) -> Result<Option<(Message, Vec<OwnedFd>)>> {
        match timeout(self.timeout, self.next(limit)).await {
            Ok(received) => received,
            // From here on the peer's sends fail. So a message is either read below or known by its
            // sender not to have arrived, and the two sides can't disagree about an `Ack`.
            Err(_) => {
                rustix::net::shutdown(&self.stream, Shutdown::Read)?;
                self.next(limit).await?.context("the peer did not answer in time").map(Some)
            }
        }
    }

    /// Like `receive`, but it is an error if the peer has left or refused.
    pub(super) async fn expect(&mut self, limit: usize) -> Result<(Message, Vec<OwnedFd>)> {
        match self.receive(limit).await?.context("the peer has gone")? {
            (Message::Refusal { reason }, _) => Err(refusal(&reason)),
            received => Ok(received),
        }
    }

    /// Tells the peer why, if it still listens.
    pub(super) async fn refuse(&mut self, error: &anyhow::Error) {
        let reason = format!("{error:#}").chars().take(MAX_REASON).collect();
        let _ = self.send(&Message::Refusal { reason }, &[]).await;
    }

    /// A peer that has stopped reading may have said why.
    async fn reason_for_leaving(&mut self) -> anyhow::Error {
        match self.receive(SMALL).await {
            Ok(Some((Message::Refusal { reason }, _))) => refusal(&reason),
            _ => anyhow!("the peer has gone"),
        }
    }

    async fn next(&mut self, limit: usize) -> Result<Option<(Message, Vec<OwnedFd>)>> {
        loop {
            if let Some(header) = self.frame[..self.filled].first_chunk() {
                let length = HEADER + Message::length(*header, limit)?;
                if self.filled == length {
                    let frame = std::mem::replace(&mut self.frame, vec![0; HEADER]);
                    self.filled = 0;
                    let descriptors = std::mem::take(&mut self.descriptors);
                    return Ok(Some((Message::decode(&frame[HEADER..])?, descriptors)));
                }
                self.frame.resize(length, 0);
            }
            let attempt =
                || receive(&self.stream, &mut self.frame[self.filled..], &mut self.descriptors);
            match self.stream.async_io(Interest::READABLE, attempt).await {
                Ok(0) if self.filled == 0 => return Ok(None),
                Ok(0) => bail!("the peer left in the middle of a message"),
                Ok(length) => self.filled += length,
                // A peer that closes with our message unread resets the socket.
                Err(error) if error.kind() == io::ErrorKind::ConnectionReset => return Ok(None),
                Err(error) => return Err(error.into()),
            }
            ensure!(self.descriptors.len() <= MAX_DESCRIPTORS, "too many descriptors");
        }
    }
}

/// Control characters are escaped, since the reason goes to a log or a terminal.
fn refusal(reason: &str) -> anyhow::Error {
    let escaped = reason.escape_debug().to_string();
    anyhow!("the peer refused: {}", escaped.replace("\\'", "'").replace("\\\"", "\""))
}

const CONTROL_SPACE: usize = rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS));

fn send(stream: &UnixStream, bytes: &[u8], descriptors: &[BorrowedFd<'_>]) -> io::Result<usize> {
    let mut space = [MaybeUninit::uninit(); CONTROL_SPACE];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if !descriptors.is_empty() && !control.push(SendAncillaryMessage::ScmRights(descriptors)) {
        return Err(io::Error::other("too many descriptors for one message"));
    }
    Ok(rustix::net::sendmsg(stream, &[IoSlice::new(bytes)], &mut control, SendFlags::NOSIGNAL)?)
}

fn receive(
    stream: &UnixStream,
    bytes: &mut [u8],
    descriptors: &mut Vec<OwnedFd>,
) -> io::Result<usize> {
    let mut space = [MaybeUninit::uninit(); CONTROL_SPACE];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let buffers = &mut [IoSliceMut::new(bytes)];
    let received = rustix::net::recvmsg(stream, buffers, &mut control, RecvFlags::CMSG_CLOEXEC)?;
    for message in control.drain() {
        if let RecvAncillaryMessage::ScmRights(passed) = message {
            descriptors.extend(passed);
        }
    }
    if received.flags.contains(ReturnFlags::CTRUNC) {
        return Err(io::Error::other("out of file descriptors"));
    }
    Ok(received.bytes)
}

#[cfg(test)]
mod tests {
    use tokio::io::AsyncReadExt;

    use super::*;

    #[tokio::test]
    async fn nothing_follows_a_frame_that_was_not_sent_whole() {
        let (ours, mut theirs) = UnixStream::pair().unwrap();
        let mut channel = Channel::new(ours, Duration::from_millis(10)).unwrap();
        let large = Message::Refusal { reason: "x".repeat(8 << 20) };
        let error = channel.send(&large, &[]).await.unwrap_err();

        // The peer wakes, so that a refusal could now be written.
        channel.timeout = Duration::from_secs(60);
        let refusing = async move { channel.refuse(&error).await };
        let mut received = Vec::new();
        tokio::join!(refusing, theirs.read_to_end(&mut received)).1.unwrap();
        assert!(large.encode().unwrap().starts_with(&received));
    }
}
