//! One direction of a relay.

use std::cell::RefCell;
use std::io::{self, ErrorKind::WouldBlock};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, Interest, ReadBuf};
use tokio::net::TcpStream;

use super::pipe::{Pipe, Pipes};
use super::socket::send;

/// A read that fills this turns its flow over to splice. Below it, one `recv` and one `send` cost
/// less than two splices and the third that finds the socket empty. It also bounds what a stalled
/// reader leaves in our memory.
const COPY_SIZE: usize = 32 * 1024;

thread_local! {
    static SCRATCH: RefCell<Box<[u8]>> = RefCell::new(vec![0; COPY_SIZE].into());
}

/// Reads what `socket` has into the thread's buffer and lends it to `take`. Empty means the end.
pub(crate) fn poll_receive<T>(
    cx: &mut Context<'_>,
    socket: &mut TcpStream,
    take: impl FnOnce(&[u8]) -> T,
) -> Poll<io::Result<T>> {
    SCRATCH.with_borrow_mut(|scratch| {
        let mut buffer = ReadBuf::new(scratch);
        // tokio takes a short read for a drained socket, which saves the call that would say so.
        ready!(Pin::new(socket).poll_read(cx, &mut buffer))?;
        Poll::Ready(Ok(take(buffer.filled())))
    })
}

pub(super) struct Flow {
    pub(super) state: FlowState,
    /// Boxed, since an idle connection has none.
    pending: Option<Box<Pending>>,
    bulk: bool,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum FlowState {
    Open,
    /// The sink is gone. The source is still read, because closing a socket with unread bytes
    /// resets it, and that would destroy what is on its way to the source.
    Discarding,
    /// The source ended, and the sink has had every byte and then a FIN.
    Finished,
}

enum Pending {
    Copied { bytes: Vec<u8>, sent: usize },
    Piped(Pipe),
}

/// What one step of a flow did.
pub(super) enum Step {
    /// This many bytes reached the sink.
    Moved(usize),
    Discarded,
    SourceEnded(io::Result<()>),
    SinkFailed(io::Error),
}

impl Flow {
    pub(super) fn new(state: FlowState, pending: Vec<u8>) -> Self {
        Self { state, pending: Pending::copied(pending), bulk: false }
    }

    pub(super) fn is_streaming(&self) -> bool {
        self.bulk
    }

    pub(super) fn has_pending(&self) -> bool {
        self.pending.is_some()
    }

    /// The bytes read and not yet sent. The flow keeps them, though no longer in a pipe.
    pub(super) fn pending(&mut self) -> io::Result<Vec<u8>> {
        match self.pending.as_deref_mut() {
            None => Ok(Vec::new()),
            Some(Pending::Copied { bytes, sent }) => Ok(bytes[*sent..].to_vec()),
            Some(Pending::Piped(pipe)) => {
                let bytes = pipe.take_bytes()?;
                self.pending = Pending::copied(bytes.clone());
                Ok(bytes)
            }
        }
    }

    /// Nothing is read while anything is pending. That is the back-pressure, and it is why a FIN
    /// can't overtake a byte.
    pub(super) fn poll_step(
        &mut self,
        cx: &mut Context<'_>,
        source: &mut TcpStream,
        sink: &TcpStream,
        pipes: &Pipes,
    ) -> Poll<Step> {
        let step = ready!(match self.state {
            FlowState::Finished => Poll::Pending,
            FlowState::Discarding => poll_discard(cx, source),
            FlowState::Open if self.has_pending() => self.poll_flush(cx, sink, pipes),
            FlowState::Open if self.bulk => self.poll_splice(cx, source, sink, pipes),
            FlowState::Open => self.poll_copy(cx, source, sink),
        });
        match step {
            Step::Moved(_) | Step::Discarded => {}
            Step::SourceEnded(_) => self.state = FlowState::Finished,
            Step::SinkFailed(_) => self.discard(),
        }
        Poll::Ready(step)
    }

    pub(super) fn discard(&mut self) {
        if self.state == FlowState::Open {
            *self = Self::new(FlowState::Discarding, Vec::new());
        }
    }

    fn poll_copy(
        &mut self,
        cx: &mut Context<'_>,
        source: &mut TcpStream,
        sink: &TcpStream,
    ) -> Poll<Step> {
        let step = ready!(poll_receive(cx, source, |bytes| {
            if bytes.is_empty() {
                return Step::SourceEnded(Ok(()));
            }
            self.bulk = bytes.len() == COPY_SIZE;
            Step::after(send(sink, bytes), |sent| {
                self.pending = Pending::copied(bytes[sent..].to_vec());
            })
        }));
        Poll::Ready(step.unwrap_or_else(|error| Step::SourceEnded(Err(error))))
    }

    fn poll_splice(
        &mut self,
        cx: &mut Context<'_>,
        source: &mut TcpStream,
        sink: &TcpStream,
        pipes: &Pipes,
    ) -> Poll<Step> {
        if let Err(error) = ready!(source.poll_read_ready(cx)) {
            return Poll::Ready(Step::SourceEnded(Err(error)));
        }
        let Some(mut pipe) = pipes.borrow() else {
            return self.poll_copy(cx, source, sink);
        };
        let step = match source.try_io(Interest::READABLE, || pipe.fill(&*source)) {
            Err(error) if error.kind() == WouldBlock => Step::Moved(0),
            Err(error) => Step::SourceEnded(Err(error)),
            Ok(0) => Step::SourceEnded(Ok(())),
            Ok(filled) => {
                self.bulk = filled >= COPY_SIZE;
                Step::after(pipe.empty_into(sink), drop)
            }
        };
        match pipe.is_empty() {
            true => pipes.give_back(pipe),
            false => self.pending = Some(Box::new(Pending::Piped(pipe))),
        }
        Poll::Ready(step)
    }

    fn poll_flush(&mut self, cx: &mut Context<'_>, sink: &TcpStream, pipes: &Pipes) -> Poll<Step> {
        if let Err(error) = ready!(sink.poll_write_ready(cx)) {
            return Poll::Ready(Step::SinkFailed(error));
        }
        let sent = sink.try_io(Interest::WRITABLE, || match self.pending.as_deref_mut() {
            None => Ok(0),
            Some(Pending::Piped(pipe)) => pipe.empty_into(sink),
            Some(Pending::Copied { bytes, sent }) => {
                send(sink, &bytes[*sent..]).inspect(|length| *sent += length)
            }
        });
        if let Some(done) = self.pending.take_if(|pending| pending.is_empty())
            && let Pending::Piped(pipe) = *done
        {
            pipes.give_back(pipe);
        }
        Poll::Ready(Step::after(sent, drop))
    }
}

impl Pending {
    fn copied(bytes: Vec<u8>) -> Option<Box<Self>> {
        (!bytes.is_empty()).then(|| Box::new(Self::Copied { bytes, sent: 0 }))
    }

    fn is_empty(&self) -> bool {
        match self {
            Self::Copied { bytes, sent } => *sent == bytes.len(),
            Self::Piped(pipe) => pipe.is_empty(),
        }
    }
}

impl Step {
    /// The step that a write amounts to. A full sink took nothing, which is no failure.
    fn after(write: io::Result<usize>, keep_rest: impl FnOnce(usize)) -> Self {
        let sent = match write {
            Ok(sent) => sent,
            Err(error) if error.kind() == WouldBlock => 0,
            Err(error) => return Self::SinkFailed(error),
        };
        keep_rest(sent);
        Self::Moved(sent)
    }
}

fn poll_discard(cx: &mut Context<'_>, source: &mut TcpStream) -> Poll<Step> {
    poll_receive(cx, source, <[u8]>::is_empty).map(|ended| match ended {
        Ok(false) => Step::Discarded,
        ended => Step::SourceEnded(ended.map(drop)),
    })
}
