//! A file on a web server, read by ranges or through a temporary copy.
//!
//! Ranges are used only if the server has them, and gives a tag that shows when the file is replaced.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::ops::Range;
use std::sync::Mutex;

use super::link::Link;
use super::request::{Answer, Failure, Resource};
use crate::backend::remote::read_ahead::{self, RemoteFile};
use crate::backend::{Input, ReadFile};
use crate::base::error::{Error, IoContext, Result, err};
use crate::base::hash::Hasher;
use crate::base::sync::lock;

/// The first request gets this much of a file, and it is kept: a format's header is read a few bytes
/// at a time, and often twice.
const BLOCK: usize = 8 << 10;

/// What tells one version of a file from another.
#[derive(Clone, PartialEq)]
struct Version {
    len: Option<usize>,
    tag: Option<String>,
}

/// Where in the file an answer's body starts, and the file's version.
fn describe(answer: &Answer) -> Result<(usize, Version), Failure> {
    let tag = answer
        .header("etag")
        .or(answer.header("last-modified"))
        .map(|tag| tag.trim_start_matches("W/").into());
    if answer.status == 200 {
        return Ok((
            0,
            Version { len: answer.header("content-length").and_then(|len| len.parse().ok()), tag },
        ));
    }
    let parse = || {
        let (range, len) =
            answer.header("content-range")?.strip_prefix("bytes ")?.split_once('/')?;
        Some((range.split('-').next()?.parse().unwrap_or(usize::MAX), len.parse().ok()?))
    };
    let (start, len) = match parse() {
        None if answer.status == 416 => (usize::MAX, 0),
        parsed => parsed
            .ok_or_else(|| err!(Io, "cannot read: the server does not say which bytes it sent"))?,
    };
    Ok((start, Version { len: Some(len), tag }))
}

fn replaced() -> Failure {
    err!(Io, "cannot read: the file was replaced while it was open").into()
}

fn wrong_bytes() -> Error {
    err!(Io, "cannot read: the server sent other bytes than were asked for")
}

/// A file's address, and the one that its redirects lead to, which later requests go to directly.
pub(super) struct Route {
    resource: Resource,
    /// Whether the resource is a file of one commit on the Hub.
    is_on_the_hub: bool,
    /// Where the redirects last led. Such an address may expire.
    url: Mutex<Link>,
}

impl Route {
    pub fn new(resource: Resource) -> Self {
        Self { url: resource.url.clone().into(), is_on_the_hub: false, resource }
    }

    /// `url` is where the resource has been resolved to.
    pub fn on_the_hub(resource: Resource, url: Link) -> Self {
        Self { resource, is_on_the_hub: true, url: url.into() }
    }

    fn get(&self, range: Option<Range<usize>>) -> Result<Answer, Failure> {
        let last = lock(&self.url).clone();
        let (asked, answer) = match self.resource.get(last.clone(), range.clone()) {
            Err(Failure::Refused(_)) if last != self.resource.url => {
                let renewed = self.renew(&last)?;
                (renewed.clone(), self.resource.get(renewed, range)?)
            }
            outcome => (last, outcome?),
        };
        if answer.url != asked {
            lock(&self.url).clone_from(&answer.url);
        }
        Ok(answer)
    }

    /// The address to ask in place of one that has expired.
    fn renew(&self, expired: &Link) -> Result<Link, Failure> {
        if !self.is_on_the_hub {
            return Ok(self.resource.url.clone());
        }
        // The lock is held meanwhile, so that all the threads spend one request of the rate limit.
        let mut url = lock(&self.url);
        if *url == *expired {
            *url = self.resource.resolve()?.url;
        }
        Ok(url.clone())
    }
}

struct Opened {
    route: Route,
    version: Version,
}

impl Opened {
    /// The answer, and where in the file its body starts.
    fn get(&self, range: Option<Range<usize>>) -> Result<(usize, Answer), Failure> {
        let answer = self.route.get(range)?;
        let (start, Version { len, tag }) = describe(&answer)?;
        let has_another_length = len.zip(self.version.len).is_some_and(|(now, then)| now != then);
        let has_another_tag = self.version.tag.is_some() && tag != self.version.tag;
        if has_another_length || has_another_tag {
            return Err(replaced());
        }
        Ok((start, answer))
    }
}

pub(super) fn open(route: Route) -> Result<Input> {
    let (mut answer, version) = route.resource.retrying(|_| {
        let answer = route.get(Some(0..BLOCK))?;
        let (_, version) = describe(&answer)?;
        Ok((answer, version))
    })?;
    let path = route.resource.shown.clone();
    let opened = Opened { route, version };
    // A file of one commit on the Hub never changes, and neither does one that the answer holds whole.
    let is_steady =
        |len: &usize| opened.version.tag.is_some() || opened.route.is_on_the_hub || *len <= BLOCK;
    let has_ranges = answer.status != 200;
    if let Some(len) = opened.version.len.filter(|len| has_ranges && is_steady(len)) {
        let mut head = Vec::new();
        let is_head = describe(&answer).is_ok_and(|(start, _)| start == 0);
        while is_head
            && head.len() <= BLOCK
            && let Ok(Some(bytes)) = answer.next()
        {
            head.extend(bytes);
        }
        let file = Ranged { opened, len, block: Mutex::new((0, head.clone())), head };
        return Ok(read_ahead::open(file, len, path));
    }
    let mut copy = Download::new().map_err(|error| error.in_file(&path))?;
    match has_ranges {
        true => copy.range = opened.version.len.map(|len| 0..len),
        false => copy.body = Some((answer, Hasher::new())),
    }
    let len = match opened.version.len {
        Some(len) => len,
        None => copy.extend_to(&opened, usize::MAX).map(|()| copy.len)?,
    };
    Ok(Input::new(Box::new(Copied { opened, copy: copy.into() }), len, path))
}

struct Ranged {
    opened: Opened,
    len: usize,
    head: Vec<u8>,
    /// The offset and the bytes of the block that the last small read fetched.
    block: Mutex<(usize, Vec<u8>)>,
}

impl Ranged {
    /// Fills `to`. After a lost connection, only the bytes that are still missing are asked for.
    fn fetch(&self, mut offset: usize, mut to: &mut [u8]) -> Result<()> {
        self.opened.route.resource.retrying(|has_advanced| {
            let (start, mut answer) = self.opened.get(Some(offset..offset + to.len()))?;
            let mut unwanted = offset.checked_sub(start).ok_or_else(wrong_bytes)?;
            while !to.is_empty() {
                let bytes = answer
                    .next()?
                    .ok_or_else(|| Failure::passing("the server's answer is cut short"))?;
                let skipped = unwanted.min(bytes.len());
                let written = to.write(&bytes[skipped..]).expect("a slice takes what fits");
                unwanted -= skipped;
                offset += written;
                *has_advanced |= written > 0;
            }
            Ok(())
        })
    }
}

impl ReadFile for Ranged {
    fn read_at(&self, offset: usize, to: &mut [u8]) -> io::Result<()> {
        let mut serve = |start: usize, bytes: &[u8]| {
            let held = offset.checked_sub(start).and_then(|at| bytes.get(at..at + to.len()));
            held.map(|bytes| to.copy_from_slice(bytes)).is_some()
        };
        if serve(0, &self.head) || {
            let (start, bytes) = &*lock(&self.block);
            serve(*start, bytes)
        } {
            return Ok(());
        }
        if to.len() > BLOCK / 2 {
            return self.fetch(offset, to).map_err(io::Error::other);
        }
        let mut block = vec![0; (BLOCK / 2).min(self.len - offset)];
        if !block.is_empty() {
            self.fetch(offset, &mut block).map_err(io::Error::other)?;
        }
        to.copy_from_slice(&block[..to.len()]);
        *lock(&self.block) = (offset, block);
        Ok(())
    }

    fn read_ahead(&self) -> usize {
        1 << 20
    }
}

impl RemoteFile for Ranged {}

/// A temporary copy of a file's start, as far as reads have needed it. All of the copy comes from
/// one answer, so it is of one version of the file.
struct Download {
    file: File,
    /// The bytes in `file`.
    len: usize,
    /// The body that is arriving, and the hash of what it has given so far.
    body: Option<(Answer, Hasher)>,
    /// What to ask for. A server that has ranges is asked for one that is the whole file.
    range: Option<Range<usize>>,
    /// The length and the hash of what an earlier answer gave. It may have been read already, so
    /// the next answer has to begin with the same bytes.
    seen: Option<(usize, u128)>,
    process: u32,
}

impl Download {
    fn new() -> Result<Self> {
        let file = tempfile::tempfile().cannot("make a temporary copy")?;
        Ok(Self { file, len: 0, body: None, range: None, seen: None, process: std::process::id() })
    }

    /// The longest start of the file that any answer has given.
    fn longest_seen(&self) -> Option<(usize, u128)> {
        self.seen.or_else(|| Some((self.len, self.body.as_ref()?.1.finish_128())))
    }

    /// The same download for a forked child, to which the connection and the file do not belong.
    fn for_a_child(&self) -> Result<Self> {
        Ok(Self { range: self.range.clone(), seen: self.longest_seen(), ..Self::new()? })
    }

    fn extend_to(&mut self, opened: &Opened, end: usize) -> Result<()> {
        opened.route.resource.retrying(|has_advanced| {
            let longest = self.seen.map_or(self.len, |(len, _)| len);
            while self.len < end || self.seen.is_some() {
                match self.take_more(opened) {
                    Ok(true) => *has_advanced |= self.seen.is_none() && self.len > longest,
                    Ok(false) if self.seen.is_none() && end == usize::MAX => break,
                    outcome => {
                        self.seen = self.longest_seen().filter(|(len, _)| *len > 0);
                        self.body = None;
                        self.len = 0;
                        outcome?;
                        return Err(Failure::passing("the server's answer is cut short"));
                    }
                }
            }
            Ok(())
        })
    }

    /// Returns false at the end of the body.
    fn take_more(&mut self, opened: &Opened) -> Result<bool, Failure> {
        let (answer, hasher) = match &mut self.body {
            Some(body) => body,
            empty => match opened.get(self.range.clone())? {
                (0, answer) => empty.insert((answer, Hasher::new())),
                _ => return Err(wrong_bytes().into()),
            },
        };
        let Some(bytes) = answer.next()? else { return Ok(false) };
        let at = SeekFrom::Start(self.len as u64);
        self.file
            .seek(at)
            .and_then(|_| self.file.write_all(&bytes))
            .cannot("write a temporary copy")?;
        let unchecked = self.seen.map_or(0, |(len, _)| len - self.len);
        let (old, new) = bytes.split_at(unchecked.min(bytes.len()));
        hasher.write(old);
        if let Some((_, hash)) = self.seen.filter(|_| old.len() == unchecked) {
            if hasher.finish_128() != hash {
                return Err(replaced());
            }
            self.seen = None;
        }
        hasher.write(new);
        self.len += bytes.len();
        Ok(true)
    }
}

struct Copied {
    opened: Opened,
    copy: Mutex<Download>,
}

impl ReadFile for Copied {
    fn read_at(&self, offset: usize, to: &mut [u8]) -> io::Result<()> {
        let copy = &mut *lock(&self.copy);
        if copy.process != std::process::id() {
            let own = copy.for_a_child()?;
            std::mem::forget(std::mem::replace(copy, own));
        }
        copy.extend_to(&self.opened, offset + to.len()).map_err(io::Error::other)?;
        copy.file.seek(SeekFrom::Start(offset as u64))?;
        copy.file.read_exact(to)
    }
}
