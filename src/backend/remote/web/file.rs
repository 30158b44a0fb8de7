//! A file on a web server, read by ranges or, where the server has none, through a temporary copy.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::ops::Range;
use std::sync::Mutex;

use reqwest::Url;

use super::request::{Answer, Failure, Resource};
use crate::backend::{Input, ReadFile};
use crate::base::error::{IoContext, Result, err};
use crate::base::sync::lock;

/// Headers are read a few bytes at a time, and often twice.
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

struct Opened {
    resource: Resource,
    version: Version,
}

impl Opened {
    fn get(&self, url: Url, range: Option<Range<usize>>) -> Result<(usize, Answer), Failure> {
        let answer = self.resource.get(url, range)?;
        let (start, Version { len, tag }) = describe(&answer)?;
        let differs = len.zip(self.version.len).is_some_and(|(now, then)| now != then)
            || tag.as_ref().zip(self.version.tag.as_ref()).is_some_and(|(now, then)| now != then);
        if differs {
            return Err(err!(Io, "cannot read: the file was replaced while it was open").into());
        }
        Ok((start, answer))
    }
}

/// `note` is shown the first answer.
pub(super) fn open(resource: Resource, note: impl FnOnce(&Answer)) -> Result<Input> {
    let (mut answer, version) = resource.retrying(|_| {
        let answer = resource.get(resource.url.clone(), Some(0..BLOCK))?;
        let (_, version) = describe(&answer)?;
        Ok((answer, version))
    })?;
    note(&answer);
    let path = resource.shown.clone();
    let opened = Opened { resource, version };
    if let Some(len) = opened.version.len.filter(|_| answer.status != 200) {
        let mut head = Vec::new();
        let is_head = describe(&answer).is_ok_and(|(start, _)| start == 0);
        while is_head
            && head.len() <= BLOCK
            && let Ok(Some(bytes)) = answer.next()
        {
            head.extend(bytes);
        }
        let file = Ranged {
            opened,
            len,
            url: answer.url.into(),
            block: Mutex::new((0, head.clone())),
            head,
        };
        return Ok(Input::new(Box::new(file), len, path));
    }
    let mut copy = Download::new(Some(answer)).map_err(|error| error.in_file(&path))?;
    let len = match opened.version.len {
        Some(len) => len,
        None => copy.extend_to(&opened, usize::MAX).map(|()| copy.len)?,
    };
    Ok(Input::new(Box::new(Copied { opened, copy: copy.into() }), len, path))
}

struct Ranged {
    opened: Opened,
    len: usize,
    /// Where the redirects last led. Such an address may expire.
    url: Mutex<Url>,
    head: Vec<u8>,
    /// The last small read, after its offset.
    block: Mutex<(usize, Vec<u8>)>,
}

impl Ranged {
    fn get(&self, range: Range<usize>) -> Result<(usize, Answer), Failure> {
        let first = &self.opened.resource.url;
        let last = lock(&self.url).clone();
        match self.opened.get(last.clone(), Some(range.clone())) {
            Err(Failure::Final(_)) if last != *first => {
                let found = self.opened.get(first.clone(), Some(range))?;
                lock(&self.url).clone_from(&found.1.url);
                Ok(found)
            }
            outcome => outcome,
        }
    }

    /// After a lost connection, it asks for the rest.
    fn fetch(&self, mut offset: usize, mut to: &mut [u8]) -> Result<()> {
        self.opened.resource.retrying(|has_advanced| {
            let (start, mut answer) = self.get(offset..offset + to.len())?;
            let mut unwanted = offset.checked_sub(start).ok_or_else(|| {
                err!(Io, "cannot read: the server sent other bytes than were asked for")
            })?;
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

/// The start of a file, as far as it has been needed.
struct Download {
    file: File,
    len: usize,
    /// The body that is arriving, and how much of it has been taken.
    body: Option<(Answer, usize)>,
    process: u32,
}

impl Download {
    fn new(answer: Option<Answer>) -> Result<Self> {
        let file = tempfile::tempfile().cannot("make a temporary copy")?;
        Ok(Self {
            file,
            len: 0,
            body: answer.map(|answer| (answer, 0)),
            process: std::process::id(),
        })
    }

    fn extend_to(&mut self, opened: &Opened, end: usize) -> Result<()> {
        opened.resource.retrying(|has_advanced| {
            while self.len < end {
                let (mut answer, taken) = match self.body.take() {
                    Some(body) => body,
                    None => (opened.get(opened.resource.url.clone(), None)?.1, 0),
                };
                let Some(bytes) = answer.next()? else {
                    return if end == usize::MAX {
                        Ok(())
                    } else {
                        Err(Failure::passing("the server's answer is cut short"))
                    };
                };
                let new = &bytes[(self.len - taken).min(bytes.len())..];
                let at = SeekFrom::Start(self.len as u64);
                self.file
                    .seek(at)
                    .and_then(|_| self.file.write_all(new))
                    .cannot("write a temporary copy")?;
                self.len += new.len();
                self.body = Some((answer, taken + bytes.len()));
                *has_advanced |= !new.is_empty();
            }
            Ok(())
        })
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
            // The connection and the file's position are the parent's.
            std::mem::forget(std::mem::replace(copy, Download::new(None)?));
        }
        copy.extend_to(&self.opened, offset + to.len()).map_err(io::Error::other)?;
        copy.file.seek(SeekFrom::Start(offset as u64))?;
        copy.file.read_exact(to)
    }
}
