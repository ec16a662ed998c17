//! The hosts of a cluster, as Open MPI, MPICH or a batch system lists them.

use std::{collections::HashMap, fs::File, io::Read, num::NonZeroU32, path::PathBuf};

use encoding_rs::UTF_8;

const MOST_BYTES: u64 = 4 << 20;

#[derive(Clone, Debug, PartialEq)]
pub struct Host {
    pub name: String,
    /// None if the file names the host once, and with no number.
    pub slots: Option<NonZeroU32>,
}

/// The hosts in the order in which they first appear.
#[derive(Clone, Debug)]
pub struct HostFile(pub Vec<Host>);

impl HostFile {
    /// A parser for clap.
    pub fn load(path: PathBuf) -> Result<Self, String> {
        let mut bytes = Vec::new();
        let read =
            File::open(path).and_then(|file| file.take(MOST_BYTES + 1).read_to_end(&mut bytes));
        if read.map_err(|cause| cause.to_string())? as u64 > MOST_BYTES {
            return Err(format!("it is larger than {} MiB", MOST_BYTES >> 20));
        }
        Self::parse(&UTF_8.decode(&bytes).0)
    }

    fn parse(text: &str) -> Result<Self, String> {
        let (mut hosts, mut places) = (Vec::<Host>::new(), HashMap::new());
        for (number, line) in (1..).zip(text.lines()) {
            let entry = line.split('#').next().unwrap_or_default().trim();
            if entry.is_empty() {
                continue;
            }
            let host = Host::parse(entry).map_err(|why| format!("line {number}: {why}"))?;
            let place = *places.entry(host.name.clone()).or_insert(hosts.len());
            match hosts.get_mut(place) {
                // PBS and LSF write a line for each slot.
                Some(known) => {
                    let [old, new] =
                        [known.slots, host.slots].map(|own| own.unwrap_or(NonZeroU32::MIN));
                    known.slots = Some(old.saturating_add(new.get()));
                }
                None => hosts.push(host),
            }
        }
        if hosts.is_empty() { Err("it names no host".into()) } else { Ok(Self(hosts)) }
    }
}

impl Host {
    /// `name`, `name:8` or `name slots=8`. Other settings, such as `max_slots`, are ignored.
    fn parse(entry: &str) -> Result<Self, String> {
        let entry = Vec::from_iter(entry.split('=').map(str::trim)).join("=");
        let mut words = entry.split_whitespace();
        let first = words.next().unwrap_or_default();
        let (name, mut slots) = first.split_once(':').map_or((first, None), |(a, b)| (a, Some(b)));
        // mpirun gets the names as one list, and hands each to ssh.
        let is_plain = |letter: char| letter.is_ascii_alphanumeric() || "-._@".contains(letter);
        if !name.starts_with(|first: char| first.is_ascii_alphanumeric())
            || !name.chars().all(is_plain)
        {
            return Err(format!("{name:?} is not a host's name"));
        }
        for word in words {
            match word.split_once('=') {
                Some(("slots", count)) => slots = Some(count),
                Some(_) => {}
                None => return Err(format!("{word:?} follows the host, where slots=N may stand")),
            }
        }
        let parse =
            |count: &str| count.parse().map_err(|_| format!("{count:?} is not a number of slots"));
        Ok(Self { name: name.into(), slots: slots.map(parse).transpose()? })
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    fn hosts(bytes: &[u8]) -> Result<String, String> {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, bytes).unwrap();
        let show = |Host { name, slots }| format!("{name}:{}", slots.map_or(0, NonZeroU32::get));
        Ok(Vec::from_iter(HostFile::load(file.path().into())?.0.into_iter().map(show)).join(" "))
    }

    #[test]
    fn each_launchers_form_gives_the_same_hosts() {
        let utf16 = "\u{feff}b:2\r\na\r\n".encode_utf16().flat_map(u16::to_le_bytes);
        for bytes in [
            b"b slots=2 max_slots=9\na\n",
            &b"\xef\xbb\xbf# rack 1\r\n\r\n  b\tslots = 2  # caf\xe9\r\na"[..],
            b"b:2\na\n",
            b"b\na\nb\n",
            &Vec::from_iter(utf16),
        ] {
            assert_eq!(hosts(bytes).unwrap(), "b:2 a:0");
        }
    }

    #[test]
    fn a_bad_line_is_named() {
        for (text, cause) in [
            ("a\n-oProxyCommand=x", "line 2: \"-oProxyCommand=x\" is not a host's name"),
            ("a,b", "not a host's name"),
            ("node[1-4]", "not a host's name"),
            ("a b", "\"b\" follows the host"),
            ("a slots=0", "\"0\" is not a number of slots"),
            ("a:many", "\"many\" is not a number of slots"),
            ("# none\n", "it names no host"),
            (&"a\n".repeat(3 << 20), "larger than 4 MiB"),
        ] {
            let error = hosts(text.as_bytes()).unwrap_err();
            assert!(error.contains(cause), "{error}");
        }
    }
}
