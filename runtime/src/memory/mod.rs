//! Device memory: owned buffers, and the views that operations take.
//!
//! Like a `Cell`, it is written through shared references, and the host only ever sees copies.

mod buffer;
mod mapped;
mod registered;
mod view;

pub use buffer::{DeviceBuffer, SymmetricBuffer};
pub(crate) use mapped::Mapped;
pub(crate) use registered::Mapping;
pub use registered::Registration;
pub(crate) use view::Origin;
pub use view::{DeviceSlice, Element, Tensor};
