//! The one template from which the source of every library kernel is made.
//!
//! A staged `one_shot_ll` comes out as:
//!
//! ```text
//! #include "all_reduce/one_shot_ll.cuh"
//! #include "fast_path/one_shot.cuh"
//! #include "fast_path/sum.cuh"
//! using namespace symheap;
//! SYMHEAP_KERNEL(symheap_one_shot_ll_unicast_staged_bf16_x4, CallArgs, 320) {
//!   using T = Bf16;
//!   using Fabric = Unicast;
//!   ...
//!   if (try_fast_path<FastPath, FastOutput>(args, args)) return;
//!   run_rounds<HeadStart>(args, [](const Round& round) {
//!     return one_shot_ll<T, Fabric, Scope>(round, round.output<T>());
//!   });
//! }
//! ```

use crate::description::Entry;

/// An alias, and the C++ type that it stands for. The type may use the aliases before it.
pub(crate) type Policy = (&'static str, String);

/// The policy that says how far a collective reaches: prims/scope.cuh.
pub(crate) fn scope(across_domains: bool) -> Policy {
    ("Scope", if across_domains { "AcrossDomains" } else { "OneDomain" }.into())
}

/// The blanks of the template.
pub(crate) struct Template<'a> {
    pub name: &'a str,
    pub headers: Vec<&'static str>,
    pub policies: Vec<Policy>,
    pub entry: Entry,
    pub function: &'static str,
    pub max_threads: u32,
    /// Whether the policies `FastPath` and `FastOutput` get the first try.
    pub has_fast_path: bool,
}

impl Template<'_> {
    /// The translation unit.
    pub fn fill(&self) -> String {
        let Self { name, function, max_threads, .. } = self;
        let (arguments, call) = match self.entry {
            Entry::Rounds | Entry::Call => ("CallArgs", "args"),
            Entry::FusedRounds | Entry::Sharded => ("FusedArgs", "args.call"),
            Entry::RoundsAfterExperts => ("FusedExpertArgs", "args.call"),
            Entry::ExpertsAlone => ("AloneExpertArgs", "args"),
            Entry::RootedRounds => ("RootedArgs", "args.call"),
            Entry::Transfer => ("TransferArgs", "args"),
            Entry::Batch => ("BatchArgs", "args.call"),
            Entry::EpilogueAlone => ("AloneArgs", "args"),
        };
        let includes = lines(&self.headers, |header| format!("#include \"{header}\""));
        let aliases =
            lines(&self.policies, |(alias, policy)| format!("  using {alias} = {policy};"));
        let prologue = match self.entry {
            Entry::RoundsAfterExperts => "  finalize_own_runs<Access>(args);\n",
            _ => "",
        };
        let fast_path = match self.has_fast_path {
            true => format!("  if (try_fast_path<FastPath, FastOutput>(args, {call})) return;\n"),
            false => String::new(),
        };
        let general_path = match self.entry {
            Entry::Rounds => format!(
                "run_rounds<HeadStart>(args, [](const Round& round) {{
    return {function}(round, round.output<T>());
  }});"
            ),
            Entry::FusedRounds | Entry::RoundsAfterExperts => format!(
                "run_fused<Access, Quant, Form, HeadStart>(args, [](const Round& round, const auto& output) {{
    return {function}(round, output);
  }});"
            ),
            Entry::RootedRounds => format!(
                "run_rounds(args.call, [&](const Round& round) {{
    return {function}(round, u32(args.root));
  }});"
            ),
            Entry::Call | Entry::Batch | Entry::Transfer | Entry::Sharded | Entry::EpilogueAlone | Entry::ExpertsAlone => {
                format!("{function}(args);")
            }
        };
        format!(
            "{includes}using namespace symheap;
SYMHEAP_KERNEL({name}, {arguments}, {max_threads}) {{
{aliases}{prologue}{fast_path}  {general_path}
}}
"
        )
    }
}

fn lines<T>(items: &[T], line: impl Fn(&T) -> String) -> String {
    items.iter().map(|item| line(item) + "\n").collect()
}
