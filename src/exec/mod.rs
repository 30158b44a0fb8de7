//! Running a graph of your own operators, with memory planned and resources attached.
//!
//! There is no autograd and no operator library: you implement [`Operator`], name its inputs and
//! outputs in a [`Graph`], and an [`Executor`] runs the nodes one after the other.
//!
//! ```
//! use parablob::exec::{Add, Call, Executor, Graph, Operator, Spec};
//! use parablob::{Blob, Context, ResourceManager, Result};
//!
//! struct Square;
//!
//! impl Operator for Square {
//!     fn outputs(&self, inputs: &[Spec]) -> Result<Vec<Spec>> {
//!         let [x] = Spec::exactly(inputs)?;
//!         Ok(vec![x.clone()])
//!     }
//!
//!     fn run(&mut self, call: &Call) -> Result<()> {
//!         let (x, mut y) = (call.cpu_input::<f32>(0)?, call.cpu_output::<f32>(0)?);
//!         y.iter_mut().zip(x.iter()).for_each(|(y, x)| *y = x * x);
//!         Ok(())
//!     }
//! }
//!
//! let mut graph = Graph::new();
//! graph.variable("x", &Blob::from(vec![1.0f32, 2.0]));
//! graph.node(Square, Context::Cpu, &["x"], &["square"]);
//! graph.node(Add, Context::Cpu, &["square", "x"], &["y"]);
//! graph.output("y");
//!
//! let mut executor = Executor::new(graph, ResourceManager::global())?;
//! executor.run()?;
//! assert_eq!(executor.output::<f32>("y")?.to_vec()?, [2.0, 6.0]);
//! # Ok::<(), parablob::Error>(())
//! ```

mod add;
mod add_to;
mod call;
mod executor;
mod graph;
mod kept;
mod memory;
mod operator;

pub use add::Add;
pub use call::Call;
pub use executor::{Executor, ExecutorOptions, NodePlan, Plan};
pub use graph::Graph;
pub use operator::{ExecType, Operator, OutputRequest, Spec};
