//! Finds NVIDIA's libraries, headers and tools: through their `_HOME` variable, then in
//! `SYMHEAP_WHEELS`, the loader's path, the usual system folders and Python's wheels.

use std::{
    env,
    ffi::OsString,
    fmt,
    path::{Path, PathBuf},
    process::{Command, Stdio},
    sync::OnceLock,
};

/// Where one NVIDIA product gets installed.
#[derive(Debug)]
struct Product {
    home_variable: &'static str,
    /// Prefixes of system installations.
    prefixes: &'static [&'static str],
    /// Folders that Debian's and Red Hat's packages use, below `lib` or `include`.
    package_folders: &'static [&'static str],
    /// Prefixes of its wheels, below `site-packages`.
    wheel_prefixes: &'static [&'static str],
}

const CUDA: Product = Product {
    home_variable: "CUDA_HOME",
    prefixes: &["/usr/local/cuda", "/opt/cuda"],
    package_folders: &[],
    wheel_prefixes: &[
        "nvidia/cu13",
        "nvidia/cuda_cccl",
        "nvidia/cuda_nvrtc",
        "nvidia/cuda_runtime",
        "nvidia/nvjitlink",
    ],
};

const NVSHMEM: Product = Product {
    home_variable: "NVSHMEM_HOME",
    prefixes: &["/usr/local/nvshmem", "/opt/nvshmem"],
    package_folders: &["nvshmem/13", "nvshmem/12", "nvshmem_13", "nvshmem_12"],
    wheel_prefixes: &["nvidia/nvshmem"],
};

const NCCL: Product = Product {
    home_variable: "NCCL_HOME",
    prefixes: &["/usr/local", "/opt/nccl"],
    package_folders: &[],
    wheel_prefixes: &["nvidia/nccl"],
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Kind {
    Library,
    Header,
    Tool,
}

/// A file that symheap needs from NVIDIA.
#[derive(Debug)]
pub struct Component {
    title: &'static str,
    product: &'static Product,
    kind: Kind,
    /// Acceptable file names, the preferred one first.
    files: &'static [&'static str],
    cu13_wheel: &'static str,
    cu12_wheel: Option<&'static str>,
}

/// NVSHMEM's host library.
pub const NVSHMEM_LIBRARY: Component = Component {
    title: "NVSHMEM",
    product: &NVSHMEM,
    kind: Kind::Library,
    files: &["libnvshmem_host.so.3"],
    cu13_wheel: "nvidia-nvshmem-cu13",
    cu12_wheel: Some("nvidia-nvshmem-cu12"),
};

/// NVSHMEM's main host header.
pub const NVSHMEM_HEADER: Component = Component {
    title: "NVSHMEM's headers",
    kind: Kind::Header,
    files: &["nvshmem_host.h"],
    ..NVSHMEM_LIBRARY
};

/// NVSHMEM's device library.
pub const NVSHMEM_ARCHIVE: Component = Component {
    title: "NVSHMEM's device library",
    files: &["libnvshmem_device.a"],
    ..NVSHMEM_LIBRARY
};

/// NCCL, for benchmarks to compare with.
pub const NCCL_LIBRARY: Component = Component {
    title: "NCCL",
    product: &NCCL,
    kind: Kind::Library,
    files: &["libnccl.so.2"],
    cu13_wheel: "nvidia-nccl-cu13",
    cu12_wheel: Some("nvidia-nccl-cu12"),
};

/// The run-time compiler.
pub const NVRTC_LIBRARY: Component = Component {
    title: "NVRTC",
    product: &CUDA,
    kind: Kind::Library,
    files: &["libnvrtc.so.13", "libnvrtc.so.12"],
    cu13_wheel: "nvidia-cuda-nvrtc",
    cu12_wheel: Some("nvidia-cuda-nvrtc-cu12"),
};

/// The run-time linker.
pub const NVJITLINK_LIBRARY: Component = Component {
    title: "nvJitLink",
    files: &["libnvJitLink.so.13", "libnvJitLink.so.12"],
    cu13_wheel: "nvidia-nvjitlink",
    cu12_wheel: Some("nvidia-nvjitlink-cu12"),
    ..NVRTC_LIBRARY
};

/// The CUDA runtime's main header.
pub const CUDA_HEADER: Component = Component {
    title: "CUDA's headers",
    product: &CUDA,
    kind: Kind::Header,
    files: &["cuda_runtime.h"],
    cu13_wheel: "nvidia-cuda-runtime nvidia-cuda-crt nvidia-cuda-cccl",
    cu12_wheel: Some("nvidia-cuda-runtime-cu12 nvidia-cuda-cccl-cu12"),
};

/// A header of libcu++, which CUDA 13 has moved into a folder of its own.
pub(crate) const LIBCUDACXX_HEADER: Component = Component {
    title: "libcu++",
    files: &["cccl/cuda/std/cstdint", "cuda/std/cstdint"],
    cu13_wheel: "nvidia-cuda-cccl",
    cu12_wheel: Some("nvidia-cuda-cccl-cu12"),
    ..CUDA_HEADER
};

/// The disassembler's front end.
pub const CUOBJDUMP: Component = Component {
    title: "cuobjdump",
    product: &CUDA,
    kind: Kind::Tool,
    files: &["cuobjdump"],
    cu13_wheel: "nvidia-cuda-cuobjdump nvidia-cuda-nvdisasm",
    cu12_wheel: None,
};

/// Where to look for components.
#[derive(Clone, Debug)]
pub(crate) enum Places {
    Everywhere,
    /// Only in these folders of wheels.
    Wheels(Vec<PathBuf>),
}

/// No usable copy of a component is in any of the places where it could be.
#[derive(Debug, thiserror::Error)]
pub struct NotFound {
    component: &'static Component,
    searched: Vec<PathBuf>,
    /// The copies that would not do, each with the reason.
    passed_over: Vec<(PathBuf, String)>,
}

impl fmt::Display for NotFound {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Component { title, product, files, cu13_wheel, cu12_wheel, .. } = self.component;
        if self.passed_over.is_empty() {
            writeln!(f, "cannot find {title} ({}). Looked in:", files.join(" or "))?;
            for folder in &self.searched {
                writeln!(f, "  {}", folder.display())?;
            }
        } else {
            writeln!(f, "cannot use any installed copy of {title}:")?;
            for (file, reason) in &self.passed_over {
                writeln!(f, "  {}: {}", file.display(), reason.replace('\n', "\n    "))?;
            }
        }
        write!(f, "Install it with `pip install {cu13_wheel}`")?;
        if let Some(wheel) = cu12_wheel {
            write!(f, " (for CUDA 12, `pip install {wheel}`)")?;
        }
        write!(f, ", or set {}.", product.home_variable)
    }
}

impl Component {
    /// The file's path.
    pub fn find(&'static self) -> Result<PathBuf, NotFound> {
        self.choose(&Places::Everywhere, |file| Ok(file.into()))
    }

    /// The folder that holds the file.
    pub fn folder(&'static self) -> Result<PathBuf, NotFound> {
        self.find().map(|file| file.with_file_name(""))
    }

    /// What `accept` makes of the first copy that it does not refuse with a reason.
    pub(crate) fn choose<T>(
        &'static self,
        places: &Places,
        accept: impl FnMut(&Path) -> Result<T, String>,
    ) -> Result<T, NotFound> {
        match places {
            Places::Everywhere => {
                self.choose_in(self.all_folders(|name| env::var_os(name), python_paths), accept)
            }
            Places::Wheels(sites) => self.choose_in(self.in_wheels(sites), accept),
        }
    }

    /// The same, among the copies in `folders`.
    pub(crate) fn choose_in<T>(
        &'static self,
        folders: impl IntoIterator<Item = PathBuf>,
        mut accept: impl FnMut(&Path) -> Result<T, String>,
    ) -> Result<T, NotFound> {
        let (mut searched, mut passed_over) = (Vec::new(), Vec::new());
        for folder in folders {
            if searched.contains(&folder) {
                continue;
            }
            let copies = self.files.iter().map(|file| folder.join(file));
            for file in copies.filter(|file| file.is_file()) {
                match accept(&file) {
                    Ok(chosen) => return Ok(chosen),
                    Err(reason) => passed_over.push((file, reason)),
                }
            }
            searched.push(folder);
        }
        Err(NotFound { component: self, searched, passed_over })
    }

    fn all_folders<'a>(
        &self,
        variable: impl Fn(&str) -> Option<OsString>,
        python_paths: impl Fn() -> &'a [PathBuf],
    ) -> impl Iterator<Item = PathBuf> {
        let paths = |name| -> Vec<PathBuf> {
            let list = variable(name).unwrap_or_default();
            env::split_paths(&list).filter(|path| !path.as_os_str().is_empty()).collect()
        };
        let home = paths(self.product.home_variable);
        let loader = if self.kind == Kind::Library { paths("LD_LIBRARY_PATH") } else { Vec::new() };
        (home.into_iter().flat_map(|prefix| self.below(&prefix)))
            .chain(self.in_wheels(&paths("SYMHEAP_WHEELS")))
            .chain(loader)
            .chain(self.system_folders())
            // Last and lazily, because asking Python costs a process.
            .chain(std::iter::once_with(python_paths).flat_map(|sites| self.in_wheels(sites)))
    }

    fn below(&self, prefix: &Path) -> Vec<PathBuf> {
        let folders: &[&str] = match self.kind {
            Kind::Library => &["lib", "lib64"],
            Kind::Header => &["include"],
            Kind::Tool => &["bin"],
        };
        folders.iter().map(|folder| prefix.join(folder)).collect()
    }

    fn in_wheels(&self, sites: &[PathBuf]) -> Vec<PathBuf> {
        (sites.iter())
            .flat_map(|site| self.product.wheel_prefixes.iter().map(|prefix| site.join(prefix)))
            .map(|prefix| self.below(&prefix).swap_remove(0))
            .collect()
    }

    fn system_folders(&self) -> Vec<PathBuf> {
        let mut roots = self.below(Path::new("/usr"));
        if self.kind == Kind::Library {
            roots.push(format!("/usr/lib/{}-linux-gnu", env::consts::ARCH).into());
        }
        let packaged = (roots.iter())
            .flat_map(|root| self.product.package_folders.iter().map(|folder| root.join(folder)));
        (self.product.prefixes.iter().flat_map(|prefix| self.below(Path::new(prefix))))
            .chain(packaged)
            .chain(roots.iter().cloned())
            .collect()
    }
}

/// The folders from which `python3` imports; none without Python.
fn python_paths() -> &'static [PathBuf] {
    static PATHS: OnceLock<Vec<PathBuf>> = OnceLock::new();
    PATHS.get_or_init(|| {
        let output = Command::new("python3")
            .args(["-c", "import sys; print('\\n'.join(sys.path))"])
            .stdin(Stdio::null())
            .output();
        let text = output.map(|output| output.stdout).unwrap_or_default();
        let paths = String::from_utf8_lossy(&text);
        paths.lines().map(PathBuf::from).filter(|path| path.is_dir()).collect()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A name that no machine has installed, so that system folders cannot answer.
    const LIBRARY: Component = Component { files: &["libsymheap_probe.so"], ..NVSHMEM_LIBRARY };

    fn install(folder: &Path) -> PathBuf {
        std::fs::create_dir_all(folder).unwrap();
        let file = folder.join(LIBRARY.files[0]);
        std::fs::write(&file, "").unwrap();
        file
    }

    fn find(
        variable: impl Fn(&str) -> Option<OsString>,
        sites: &[PathBuf],
    ) -> Result<PathBuf, NotFound> {
        LIBRARY.choose_in(LIBRARY.all_folders(variable, || sites), |file| Ok(file.into()))
    }

    #[test]
    fn the_home_variable_wins_over_a_wheel() {
        let root = tempfile::tempdir().unwrap();
        let in_home = install(&root.path().join("my home/lib64"));
        let in_wheel = install(&root.path().join("site/nvidia/nvshmem/lib"));
        let sites = [root.path().join("site")];
        let home =
            |name: &str| (name == "NVSHMEM_HOME").then(|| root.path().join("my home").into());
        assert_eq!(find(home, &sites).unwrap(), in_home);
        assert_eq!(find(|_| None, &sites).unwrap(), in_wheel);
    }

    #[test]
    fn a_missing_library_says_where_it_was_sought_and_how_to_get_it() {
        let home = |name: &str| (name == "NVSHMEM_HOME").then(|| "/nowhere".into());
        let sites = [PathBuf::from("/site")];
        let message = find(home, &sites).unwrap_err().to_string();
        for part in [
            "/nowhere/lib",
            "/usr/local/nvshmem/lib",
            "/site/nvidia/nvshmem/lib",
            "pip install nvidia-nvshmem-cu13",
            "pip install nvidia-nvshmem-cu12",
            "NVSHMEM_HOME",
        ] {
            assert!(message.contains(part), "{part} is not in: {message}");
        }
    }
}
