//! Listings of machine code. Making one takes about half as long as compiling, so they are cached too.

use std::{
    path::{Path, PathBuf},
    process::Command,
    sync::LazyLock,
};

use symheap_kernels::{Cache, Compiler, Error, Program, locate};

/// The analysis of data flow only adds notes on branches.
const NVDISASM_OPTIONS: [&str; 2] = ["--print-code", "--no-dataflow"];

/// The resources that `program` uses, and then its instructions.
pub fn listing(compiler: &dyn Compiler, program: &Program) -> String {
    static TOOLS: LazyLock<String> = LazyLock::new(|| {
        ["cuobjdump", "nvdisasm"].map(|tool| run(tool, &["--version"], None)).concat()
    });
    let version = format!("{} {} {NVDISASM_OPTIONS:?}", compiler.version(), *TOOLS);
    let listing = Cache::from_environment().get(&Disassembler { compiler, version }, program);
    String::from_utf8(listing.unwrap_or_else(|error| panic!("{error}")).image).unwrap()
}

/// A compiler whose output is the listing of another's.
struct Disassembler<'a> {
    compiler: &'a dyn Compiler,
    version: String,
}

impl Compiler for Disassembler<'_> {
    fn version(&self) -> &str {
        &self.version
    }

    fn options(&self) -> &[String] {
        self.compiler.options()
    }

    fn extension(&self) -> &'static str {
        "sass"
    }

    fn linked_programs(&self, program: &Program) -> Vec<Program> {
        self.compiler.linked_programs(program)
    }

    fn compile(&self, program: &Program) -> Result<Vec<u8>, Error> {
        let cubin = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&cubin, Cache::from_environment().get(self.compiler, program)?.image)
            .unwrap();
        let resources = run("cuobjdump", &["--dump-resource-usage"], Some(cubin.path()));
        Ok((resources + &run("nvdisasm", &NVDISASM_OPTIONS, Some(cubin.path()))).into())
    }
}

fn run(tool: &str, options: &[&str], cubin: Option<&Path>) -> String {
    static CUOBJDUMP: LazyLock<PathBuf> = LazyLock::new(|| {
        locate::CUOBJDUMP.find().unwrap_or_else(|missing| panic!("this test cannot run: {missing}"))
    });
    let tool = CUOBJDUMP.with_file_name(tool);
    let output = Command::new(&tool).args(options).args(cubin).output();
    let output = output.unwrap_or_else(|cause| panic!("cannot start {tool:?}: {cause}"));
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}
