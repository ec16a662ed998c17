//! A translation unit, and the embedded headers that it may include.

use include_dir::{Dir, DirEntry, include_dir};

use crate::{fabric::Fabric, includes};

static CUDA: Dir<'static> = include_dir!("$CARGO_MANIFEST_DIR/cuda");

const WATCHED: &str = "#define SYMHEAP_WATCHED true";

/// CUDA C++ source that is ready for either compiler.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Program {
    /// Names the program in messages and in the cache.
    pub name: String,
    /// The translation unit.
    pub source: String,
    /// Every header that it can include, as (path, text). Only those that it does include reach the
    /// compiler and the cache's key.
    pub headers: Vec<(String, String)>,
    /// Whether on a GPU it must be linked with NVSHMEM.
    pub uses_network: bool,
}

impl Program {
    /// Specialises `source` for a domain of `ranks` and its kind of multicast.
    pub fn new(name: &str, source: &str, ranks: usize, multicast: Fabric) -> Self {
        let source = format!(
            "#define SYMHEAP_RANKS {ranks}\n#define SYMHEAP_MULTICAST {multicast:?}\n{WATCHED}\n#line 1\n{source}"
        );
        let mut headers = Vec::new();
        collect_headers(&CUDA, &mut headers);
        headers.sort();
        Self { name: name.to_owned(), source, headers, uses_network: false }
    }

    /// Without the flight recorder, the mismatch check and the deadlines, to measure their cost.
    #[must_use]
    pub fn unwatched(self) -> Self {
        Self { source: self.source.replacen(WATCHED, "#define SYMHEAP_WATCHED false", 1), ..self }
    }

    /// The headers that it includes, directly or not, as (path, text).
    pub fn included_headers(&self) -> Vec<&(String, String)> {
        includes::reached(&self.source, &self.headers)
    }

    /// The functions through which kernels reach NVSHMEM. They come from this program's headers, in
    /// which a test may have planted a bug.
    pub(crate) fn nvshmem_glue(&self) -> Self {
        let glue = Self::new("nvshmem", "#include \"arch/nvshmem.cu\"\n", 1, Fabric::Unicast);
        let headers = includes::reached(&glue.source, &self.headers).into_iter().cloned().collect();
        Self { headers, ..glue }
    }

    /// The kernel `test_multicast`, a known-answer test for a domain of `ranks`.
    pub fn multicast_test(ranks: usize) -> Self {
        Self::new(
            "test_multicast",
            "#include \"self_test/multicast.cuh\"\n",
            ranks,
            Fabric::Hardware,
        )
    }

    /// The kernel `test_network`, a known-answer test of a put with a signal.
    pub fn network_test() -> Self {
        let source = "#include \"self_test/network.cuh\"\n";
        Self { uses_network: true, ..Self::new("test_network", source, 1, Fabric::Unicast) }
    }

    /// The kernel `hold`, which keeps a stream busy.
    pub fn hold() -> Self {
        Self::new("hold", "#include \"stream/hold.cuh\"\n", 1, Fabric::Unicast)
    }
}

fn collect_headers(folder: &Dir<'_>, headers: &mut Vec<(String, String)>) {
    for entry in folder.entries() {
        match entry {
            DirEntry::Dir(inner) => collect_headers(inner, headers),
            DirEntry::File(file) => headers.push((
                file.path().to_string_lossy().into_owned(),
                String::from_utf8_lossy(file.contents()).into_owned(),
            )),
        }
    }
}
