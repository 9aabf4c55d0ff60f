//! One direction of a relay: it reads from one socket, the source, and writes to the other, the sink.

use std::io;

use super::pipe::{Pipe, Pipes};
use super::socket::Socket;

/// The most that one read copies. A read this large switches its direction to `splice`. For smaller
/// ones, a `recv` and a `send` cost less than two splices and a third that finds the socket empty.
/// It also bounds the memory that a stalled reader can make us hold.
pub(super) const COPY_SIZE: usize = 32 * 1024;

/// The socket buffers on the way hold less than this, so a sink that has taken it has been reading.
const KEPT_UP_BYTES: u32 = 8 << 20;

pub(super) struct Direction {
    pub(super) state: DirectionState,
    /// Bytes read that the sink has not yet taken. Boxed, since an idle connection has none.
    pending: Option<Box<Pending>>,
    /// The last read was large, so the next one is spliced.
    is_streaming: bool,
    /// What the sink has taken in this process. It stops counting at its maximum.
    delivered: u32,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum DirectionState {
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

/// What one step of a direction did.
pub(super) enum Step {
    /// This many bytes reached the sink.
    Moved(usize),
    SourceEnded(io::Result<()>),
    SinkFailed(io::Error),
}

impl Direction {
    pub(super) fn new(state: DirectionState, pending: Vec<u8>) -> Self {
        Self { state, pending: Pending::copied(pending), is_streaming: false, delivered: 0 }
    }

    pub(super) fn is_open(&self) -> bool {
        self.state == DirectionState::Open
    }

    pub(super) fn is_finished(&self) -> bool {
        self.state == DirectionState::Finished
    }

    pub(super) fn is_streaming(&self) -> bool {
        self.is_streaming
    }

    pub(super) fn has_pending(&self) -> bool {
        self.pending.is_some()
    }

    pub(super) fn pending_length(&self) -> usize {
        self.pending.as_deref().map_or(0, Pending::len)
    }

    /// Whether its next step would take bytes from the source to deliver them.
    pub(super) fn would_read(&self) -> bool {
        self.is_open() && !self.has_pending()
    }

    /// The bytes read and not yet sent. The direction keeps them, though no longer in a pipe.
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
    pub(super) fn can_step(&self, source: &Socket, sink: &Socket) -> bool {
        match self.state {
            DirectionState::Open if self.has_pending() => sink.is_writable(),
            DirectionState::Open | DirectionState::Discarding => source.is_readable(),
            DirectionState::Finished => false,
        }
    }

    /// Writes what is pending, or else reads up to `max_bytes` and writes that.
    pub(super) fn step(
        &mut self,
        source: &mut Socket,
        sink: &mut Socket,
        max_bytes: usize,
        buffer: &mut [u8],
        pipes: &Pipes,
    ) -> Step {
        let step = match self.pending.take() {
            Some(pending) => self.flush(pending, sink, pipes),
            None => self.transfer(source, sink, max_bytes, buffer, pipes),
        };
        match step {
            Step::Moved(sent) => self.delivered = self.delivered.saturating_add(sent as u32),
            Step::SourceEnded(_) => *self = Self::new(DirectionState::Finished, Vec::new()),
            Step::SinkFailed(_) => self.discard(),
        }
        step
    }

    /// Drops what is pending, and all that the source sends from now on.
    pub(super) fn discard(&mut self) {
        if self.is_open() {
            *self = Self::new(DirectionState::Discarding, Vec::new());
        }
    }

    fn transfer(
        &mut self,
        source: &mut Socket,
        sink: &mut Socket,
        max_bytes: usize,
        buffer: &mut [u8],
        pipes: &Pipes,
    ) -> Step {
        let wants_pipe = self.is_streaming && source.can_splice();
        let pipe = if wants_pipe { pipes.borrow(self.delivered >= KEPT_UP_BYTES) } else { None };
        match pipe {
            Some(pipe) => self.splice(source, sink, max_bytes, pipe, pipes),
            None => self.copy(source, sink, &mut buffer[..max_bytes.min(COPY_SIZE)]),
        }
    }

    fn copy(&mut self, source: &mut Socket, sink: &mut Socket, buffer: &mut [u8]) -> Step {
        match source.receive(buffer) {
            Err(error) => Step::SourceEnded(Err(error)),
            Ok(Some([])) => Step::SourceEnded(Ok(())),
            Ok(Some(bytes)) if self.is_open() => {
                self.is_streaming = bytes.len() == COPY_SIZE;
                let step = Step::from_write(sink.send(bytes));
                if let Step::Moved(sent) = step {
                    self.pending = Pending::copied(bytes[sent..].to_vec());
                }
                step
            }
            Ok(_) => Step::Moved(0),
        }
    }

    fn splice(
        &mut self,
        source: &mut Socket,
        sink: &mut Socket,
        max_bytes: usize,
        mut pipe: Pipe,
        pipes: &Pipes,
    ) -> Step {
        let step = match pipe.fill(source, max_bytes) {
            Err(error) => Step::SourceEnded(Err(error)),
            Ok(None) => Step::Moved(0),
            // An urgent byte with a FIN behind it also gives 0. A copy tells the two apart.
            Ok(Some(0)) => {
                self.is_streaming = false;
                Step::Moved(0)
            }
            Ok(Some(filled)) => {
                self.is_streaming = filled >= COPY_SIZE;
                Step::from_write(pipe.empty_into(sink))
            }
        };
        if pipe.is_empty() {
            pipes.give_back(pipe);
        } else {
            self.pending = Some(Box::new(Pending::Piped(pipe)));
        }
        step
    }

    fn flush(&mut self, mut pending: Box<Pending>, sink: &mut Socket, pipes: &Pipes) -> Step {
        let step = Step::from_write(pending.write_to(sink));
        if pending.len() > 0 {
            self.pending = Some(pending);
        } else if let Pending::Piped(pipe) = *pending {
            pipes.give_back(pipe);
        }
        step
    }
}

impl Pending {
    fn copied(bytes: Vec<u8>) -> Option<Box<Self>> {
        (!bytes.is_empty()).then(|| Box::new(Self::Copied { bytes, sent: 0 }))
    }

    fn write_to(&mut self, sink: &mut Socket) -> io::Result<Option<usize>> {
        match self {
            Self::Piped(pipe) => pipe.empty_into(sink),
            Self::Copied { bytes, sent } => {
                let length = sink.send(&bytes[*sent..])?;
                *sent += length.unwrap_or(0);
                Ok(length)
            }
        }
    }

    fn len(&self) -> usize {
        match self {
            Self::Copied { bytes, sent } => bytes.len() - sent,
            Self::Piped(pipe) => pipe.len(),
        }
    }
}

impl Step {
    /// A full sink takes no bytes, which is not a failure.
    fn from_write(write: io::Result<Option<usize>>) -> Self {
        write.map_or_else(Self::SinkFailed, |sent| Self::Moved(sent.unwrap_or(0)))
    }
}
