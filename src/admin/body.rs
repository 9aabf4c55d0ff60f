//! An answer's bytes. A large one is compressed as it is made, and is never whole in memory.

use std::io::{self, BufWriter, Cursor, Read, Write};
use std::iter;

use flate2::Compression;
use flate2::bufread::GzDecoder;
use flate2::write::GzEncoder;
use futures_util::{StreamExt, stream};
use http_body_util::combinators::BoxBody;
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::Response;
use hyper::body::{Bytes, Frame};
use hyper::header::{ACCEPT_ENCODING, CONTENT_ENCODING, CONTENT_LENGTH, HeaderMap, VARY};
use hyper::http::HeaderValue;

/// Expanding this much holds the main thread for some tens of microseconds.
const CHUNK: usize = 32 * 1024;

/// Room for a scrape of 10,000 tenants. Pages that stay empty cost nothing, whereas a buffer that
/// grew would leave its earlier copies resident.
const RESERVED: usize = 4 << 20;

/// Its clones share their bytes.
#[derive(Clone)]
pub(super) enum Body {
    Plain(Bytes),
    Gzip { compressed: Bytes, plain_length: u64 },
}

pub(super) type HttpResponse = Response<BoxBody<Bytes, io::Error>>;

impl Body {
    pub(super) fn compress(
        write: impl FnOnce(&mut dyn Write) -> io::Result<()>,
    ) -> io::Result<Self> {
        let encoder = GzEncoder::new(Vec::with_capacity(RESERVED), Compression::new(3));
        let mut writer = BufWriter::with_capacity(CHUNK, Counted { inner: encoder, bytes: 0 });
        write(&mut writer)?;
        let Counted { inner: encoder, bytes: plain_length } = writer.into_inner()?;
        Ok(Self::Gzip { compressed: encoder.finish()?.into(), plain_length })
    }

    pub(super) fn into_response(self, request: &HeaderMap) -> HttpResponse {
        let (compressed, plain_length) = match self {
            Self::Plain(bytes) => return whole(bytes),
            Self::Gzip { compressed, plain_length } => (compressed, plain_length),
        };
        let (mut response, name, value) = if accepts_gzip(request) {
            (whole(compressed), CONTENT_ENCODING, HeaderValue::from_static("gzip"))
        } else {
            (expanded(compressed), CONTENT_LENGTH, plain_length.into())
        };
        response.headers_mut().insert(name, value);
        response.headers_mut().insert(VARY, ACCEPT_ENCODING.into());
        response
    }
}

fn whole(bytes: Bytes) -> HttpResponse {
    Response::new(Full::new(bytes).map_err(|never| match never {}).boxed())
}

/// Expands a chunk whenever the caller has room for one.
fn expanded(compressed: Bytes) -> HttpResponse {
    let mut decoder = GzDecoder::new(Cursor::new(compressed));
    let chunks = iter::from_fn(move || {
        let mut chunk = Vec::with_capacity(CHUNK);
        let read = decoder.by_ref().take(CHUNK as u64).read_to_end(&mut chunk);
        read.map(|length| (length > 0).then(|| Frame::data(chunk.into()))).transpose()
    });
    // A fast caller must not keep the probes and the drains waiting.
    let chunks = stream::iter(chunks).then(async |chunk| {
        tokio::task::yield_now().await;
        chunk
    });
    Response::new(BodyExt::boxed(StreamBody::new(chunks)))
}

/// A caller that gives gzip a weight gets plain text, which is always acceptable to a scraper.
fn accepts_gzip(request: &HeaderMap) -> bool {
    let lists = request.get_all(ACCEPT_ENCODING).into_iter().filter_map(|it| it.to_str().ok());
    lists.flat_map(|list| list.split(',')).any(|coding| coding.trim().eq_ignore_ascii_case("gzip"))
}

struct Counted<W> {
    inner: W,
    bytes: u64,
}

impl<W: Write> Write for Counted<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.inner.write(bytes).inspect(|written| self.bytes += *written as u64)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.inner.flush()
    }
}
