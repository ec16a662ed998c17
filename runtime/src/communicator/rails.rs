//! This rank's rail schedules, on the device.

use symheap_kernels::abi::{RailArgs, RailStep};

use crate::{
    DeviceBuffer, Group, Result,
    plan::{Grid, Layout, rail::Algorithm},
};

pub(super) struct Rails {
    /// For each algorithm: the arguments that do not depend on the call, and the steps.
    schedules: Vec<(RailArgs, DeviceBuffer<RailStep>)>,
}

impl Rails {
    pub fn new(group: &Group, layout: &Layout) -> Result<Self> {
        let (context, rail) = (group.context(), group.rail()?);
        let domains = rail.len() as u32;
        let own = rail.iter().position(|&rank| rank == group.rank()).unwrap_or(0) as u32;
        let upload = |algorithm: Algorithm| {
            let mut schedule = algorithm.schedule(domains, own);
            for step in &mut schedule.steps {
                step.pe = group.members()[rail[step.domain as usize]] as u32;
            }
            let steps = DeviceBuffer::new(context, schedule.steps.len())?;
            let arguments = RailArgs {
                steps: steps.as_slice().address(),
                step_count: schedule.steps.len() as u32,
                parts: algorithm.parts(domains),
                rotation: schedule.rotation,
                result: schedule.result,
                scratch: 0,
                flags: layout.rail_flags,
                buffers: layout.rail_buffers,
            };
            // SAFETY: the buffer has the length of the steps.
            unsafe {
                context.service.upload(arguments.steps, bytemuck::cast_slice(&schedule.steps))
            }?;
            Ok((arguments, steps))
        };
        let algorithms = Algorithm::ALL.into_iter().filter(|_| domains > 1);
        Ok(Self { schedules: algorithms.map(upload).collect::<Result<_>>()? })
    }

    pub fn arguments(&self, algorithm: Option<Algorithm>, grid: &Grid) -> RailArgs {
        algorithm.map_or(bytemuck::Zeroable::zeroed(), |algorithm| RailArgs {
            scratch: grid.rail_scratch.into(),
            ..self.schedules[algorithm as usize].0
        })
    }
}
