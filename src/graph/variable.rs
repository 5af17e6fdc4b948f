//! Variables: named values that live in an engine from one launch to the next.

use std::borrow::Borrow;
use std::fmt;
use std::sync::atomic::{AtomicU64, Ordering};

use super::record::legal_count;
use super::{Graph, Init, Mistake, NodeId, Op, Operand, Port, Recorded, Role, Tensor, Term, TiedNames, Variable};
use crate::base::{DType, IntoShape};

/// Names that start with this belong to the engine.
const RESERVED: &str = "refrain.";

pub(crate) fn is_reserved(name: &str) -> bool {
    name.starts_with(RESERVED)
}

pub(super) fn refuse_reserved(name: &str) -> Recorded<()> {
    if is_reserved(name) {
        return Err(Mistake::name(name, format!("starts with {RESERVED:?}, which the engine keeps for itself")));
    }
    Ok(())
}

/// The identity of a layer or the like, which only its copies share.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Owner(u64);

impl Owner {
    pub fn unique() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Self(NEXT.fetch_add(1, Ordering::Relaxed))
    }
}

/// A variable's state at some point of a recording.
#[derive(Default)]
pub(super) struct Binding {
    /// The value that the variable has when a launch starts, and the one after its latest `set`.
    pub first_read: NodeId,
    pub last_read: NodeId,
    /// The value of the last `set`.
    pub next: Option<NodeId>,
    owner: Option<Owner>,
    is_frozen: bool,
    is_differentiated: bool,
}

impl Binding {
    pub fn current(&self) -> NodeId {
        self.last_read
    }
}

/// A handle to a variable of a [`Graph`]. Graphs on one engine share variables by name.
#[derive(Clone, Copy)]
pub struct Var<'g> {
    graph: &'g Graph,
    /// `None` if the declaration was a mistake.
    number: Option<usize>,
}

impl Graph {
    /// Declares a variable that optimizers train. Declaring it again gives the same variable, with
    /// the first `init`.
    #[track_caller]
    pub fn param(&self, name: impl AsRef<str>, dtype: DType, shape: impl IntoShape, init: Init) -> Var<'_> {
        self.user_variable(Role::Param, name.as_ref(), dtype, &shape.into_shape(), init)
    }

    /// Declares a variable that is not trained, such as a counter or an optimizer's moment.
    #[track_caller]
    #[doc(alias = "register_buffer")]
    pub fn state(&self, name: impl AsRef<str>, dtype: DType, shape: impl IntoShape, init: Init) -> Var<'_> {
        self.user_variable(Role::State, name.as_ref(), dtype, &shape.into_shape(), init)
    }

    /// Declares a variable that is not part of any checkpoint, such as a data set or a cache. `save`
    /// and `load` skip it. Fill it with given values in `init`, or with
    /// [`Engine::write`](crate::Engine::write).
    ///
    /// `init` has to be zeros, a constant or given values. A random one or a copy is a mistake, since a
    /// resumed run could start with other values; declare such a variable with [`state`](Self::state).
    ///
    /// ```
    /// # use refrain::{DType, Graph, Init};
    /// # let g = Graph::new();
    /// # let pixels = vec![0_u8; 1000 * 784];
    /// let images = g.data("images", DType::U8, [1000, 784], Init::values(&pixels));
    /// let batch = images.get().index_select(0, g.randint(0, 1000, [128]));
    /// # g.check().unwrap();
    /// ```
    #[track_caller]
    pub fn data(&self, name: impl AsRef<str>, dtype: DType, shape: impl IntoShape, init: Init) -> Var<'_> {
        self.user_variable(Role::Data, name.as_ref(), dtype, &shape.into_shape(), init)
    }

    /// The parameters declared so far whose names start with `prefix`, in order of declaration and
    /// without the frozen ones. End a layer's name with its dot: `"h1"` also matches `h10.weight`.
    pub fn params(&self, prefix: impl AsRef<str>) -> Vec<Var<'_>> {
        let state = self.state.borrow();
        let variables = state.trace.variables.iter().zip(&state.bindings).enumerate();
        variables
            .filter(|(_, (variable, binding))| variable.role == Role::Param && !binding.is_frozen)
            .filter(|(_, (variable, _))| {
                [&variable.port.name]
                    .into_iter()
                    .chain(&variable.aliases.certain)
                    .any(|name| name.starts_with(prefix.as_ref()))
            })
            .map(|(number, _)| Var { graph: self, number: Some(number) })
            .collect()
    }

    /// The names that [`Var::alias`] or an imported model has given to tied weights. A checkpoint has these keys too.
    pub fn aliases(&self) -> Vec<String> {
        self.state.borrow().trace.variables.iter().flat_map(|variable| variable.aliases.certain.clone()).collect()
    }

    /// Keeps this graph from training these parameters. They cost no gradient work and no optimizer
    /// state, and other graphs may still train them. Call it after the forward pass has declared
    /// them, and before any gradient is taken.
    ///
    /// ```
    /// # use refrain::{DType, Graph, nn::{Layer, Linear}, optim::{AdamW, Optimizer}};
    /// # let g = Graph::new();
    /// let features = Linear::new("body", 8, 8).forward(g.input("x", DType::F32, [4, 8]));
    /// let loss = Linear::new("head", 8, 1).forward(features).mse_loss(0.0);
    /// g.freeze(g.params("body."));
    /// AdamW::new(1e-3).minimize(loss); // trains the head alone
    /// # g.check().unwrap();
    /// ```
    #[track_caller]
    #[doc(alias = "requires_grad")]
    pub fn freeze<'g, V: Borrow<Var<'g>>>(&'g self, params: impl IntoIterator<Item = V>) {
        let params: Vec<Var<'g>> = params.into_iter().map(|param| *param.borrow()).collect();
        self.attempt("freeze", || {
            if params.is_empty() {
                return Err(Mistake::no_variables());
            }
            for param in params {
                let name = param.name();
                let number = self.own(param.get()).and(param.number())?;
                if param.role()? != Role::Param {
                    return Err(Mistake::argument(format!("{name:?} is no parameter, so no optimizer trains it")));
                }
                let binding = &mut self.state.borrow_mut().bindings[number];
                if binding.is_differentiated {
                    return Err(Mistake::argument(format!(
                        "the gradient of {name:?} has been taken already; call `freeze` before the optimizer"
                    )));
                }
                binding.is_frozen = true;
            }
            Ok(())
        });
    }

    #[track_caller]
    pub(crate) fn user_variable(&self, role: Role, name: &str, dtype: DType, shape: &[usize], init: Init) -> Var<'_> {
        let declared = self.attempt(role.name(), || {
            refuse_reserved(name)?;
            if role == Role::Param && !dtype.is_float() {
                return Err(
                    Mistake::dtype("a float type", dtype).advise("only floats are trained, so use one, or `state`")
                );
            }
            if role == Role::Table && shape.is_empty() {
                return Err(Mistake::shape("a first axis of rows", shape));
            }
            if role == Role::Data && (init.is_random() || matches!(init, Init::CopyOf(_))) {
                return Err(Mistake::argument(
                    "checkpoints leave `data` out, so a resumed run could not repeat a random or copied initial value; \
                     use `state`, which is saved, or give the values with `Init::values`",
                ));
            }
            self.variable(Port { name: name.to_owned(), dtype, shape: shape.into() }, init, role)
        });
        declared.unwrap_or(Var { graph: self, number: None })
    }

    /// Gives a variable the new `value`. `before` is its current one.
    pub(super) fn bind(&self, variable: usize, before: NodeId, value: Tensor<'_>) -> Recorded<()> {
        let next = value.detach().id()?;
        let state = &mut *self.state.borrow_mut();
        state.overwritten.extend((!state.context.blocks.is_empty()).then_some((variable, before)));
        state.bindings[variable].last_read = next;
        let first_read = state.bindings[variable].first_read;
        state.first_reads.insert(next, first_read);
        state.bindings[variable].next = Some(next);
        Ok(())
    }

    pub(crate) fn variable(&self, port: Port, init: Init, role: Role) -> Recorded<Var<'_>> {
        legal_count(&port.shape)?;
        let init = init.for_port(&port)?;
        let number = {
            let state = self.state.borrow();
            let find =
                |name: &str| state.variable_numbers.get(name).map(|&number| (number, &state.trace.variables[number]));
            if let Some((number, earlier)) = find(&port.name) {
                if earlier.port == port && earlier.role == role {
                    return Ok(Var { graph: self, number: Some(number) });
                }
                let role = earlier.role.name();
                let Port { dtype, shape, .. } = &earlier.port;
                let site = &earlier.site;
                let reason = format!("is already {role} {dtype}{shape:?} from {site}; give one of them another name");
                return Err(Mistake::name(&port.name, reason));
            }
            if let Init::CopyOf(source) = &init {
                let unknown =
                    || Mistake::argument(format!("there is no variable {source:?} to copy; declare it first"));
                let shape = &find(source).ok_or_else(unknown)?.1.port.shape;
                if *shape != port.shape {
                    return Err(Mistake::shape(format!("the shape {shape:?} of {source:?}"), &port.shape));
                }
            }
            state.bindings.len()
        };
        let read = self.unconditionally(|| self.push(Op::Read(number), port.dtype, &port.shape, &[]))?.id()?;
        let state = &mut *self.state.borrow_mut();
        let site = state.trace.dag[read].origin.site.clone();
        state.variable_numbers.insert(port.name.clone(), number);
        state.trace.variables.push(Variable { port, init, role, site, aliases: TiedNames::default(), share: None });
        state.bindings.push(Binding { first_read: read, last_read: read, ..Binding::default() });
        Ok(Var { graph: self, number: Some(number) })
    }
}

impl<'g> Var<'g> {
    /// The variable's value at this point of the recording: that of the last [`set`](Self::set).
    pub fn get(self) -> Tensor<'g> {
        self.number.into_iter().for_each(|number| self.graph.carry_variable(number));
        let current = self.number.map(|number| self.graph.state.borrow().bindings[number].current());
        current.map_or(Tensor::invalid(self.graph), |id| Tensor::new(self.graph, id))
    }

    /// Gives the variable a new value of its own type and shape; a single number fills it.
    /// No gradient flows through the update.
    #[track_caller]
    pub fn set(self, value: impl Operand<'g>) {
        let value = Term::of(value);
        self.graph.attempt("set", || {
            let dtype = self.dtype();
            let shape = self.get().dims()?;
            let value = match value {
                Term::Literal(_) => value.to(self.graph, dtype)?,
                Term::Tensor(tensor) => self.graph.own(tensor)?,
            };
            if value.dtype() != dtype {
                return Err(Mistake::dtype(format!("{dtype}, the type of {:?}", self.name()), value.dtype()));
            }
            let found = value.dims()?;
            if !found.is_empty() && found != shape {
                return Err(Mistake::shape(format!("{shape:?}, the shape of {:?}", self.name()), &found));
            }
            self.graph.bind(self.number()?, self.get().id()?, value.expand_to(&shape)?)
        });
    }

    /// Gives a tied weight one more name. A load takes the value from either name, a save writes it under both, and
    /// [`Graph::params`] finds it by either.
    ///
    /// ```
    /// # use refrain::{DType, Graph, Init};
    /// # let g = Graph::new();
    /// let embedding = g.param("embed_tokens.weight", DType::F32, [100, 8], Init::Zeros);
    /// embedding.alias("lm_head.weight");
    /// assert_eq!(g.params("lm_head.")[0].name(), "embed_tokens.weight");
    /// ```
    #[track_caller]
    #[doc(alias = "tie_weights")]
    pub fn alias(self, name: impl AsRef<str>) {
        let aliases = TiedNames { certain: vec![name.as_ref().to_owned()], possible: Vec::new() };
        self.graph.attempt("alias", || self.add_aliases(&aliases));
    }

    pub(crate) fn add_aliases(self, aliases: &TiedNames) -> Recorded<()> {
        let number = self.number()?;
        let state = &mut *self.graph.state.borrow_mut();
        for name in &aliases.certain {
            refuse_reserved(name)?;
            if state.variable_numbers.contains_key(name) {
                return Err(Mistake::name(name, "is a variable already; to tie two layers, use one variable in both"));
            }
        }
        state.trace.variables[number].aliases.merge(aliases);
        Ok(())
    }

    /// The name under which the engine keeps the variable.
    pub fn name(self) -> String {
        let state = self.graph.state.borrow();
        self.number.map(|number| state.trace.variables[number].port.name.clone()).unwrap_or_default()
    }

    /// The size of each axis.
    pub fn shape(self) -> Vec<usize> {
        self.get().shape()
    }

    /// The element type.
    pub fn dtype(self) -> DType {
        self.get().dtype()
    }

    /// The graph that declared the variable.
    pub fn graph(self) -> &'g Graph {
        self.graph
    }

    /// All that another graph needs to declare the same variable.
    pub(crate) fn declaration(self) -> Recorded<Variable> {
        Ok(self.graph.state.borrow().trace.variables[self.number()?].clone())
    }

    pub(crate) fn role(self) -> Recorded<Role> {
        Ok(self.graph.state.borrow().trace.variables[self.number()?].role)
    }

    /// Notes that a gradient is taken for the variable, which must not be frozen.
    pub(super) fn mark_differentiated(self) -> Recorded<()> {
        let name = self.name();
        let binding = &mut self.graph.state.borrow_mut().bindings[self.number()?];
        if binding.is_frozen {
            return Err(Mistake::argument(format!("{name:?} is frozen in this graph, so it has no gradient")));
        }
        binding.is_differentiated = true;
        Ok(())
    }

    pub(super) fn number(self) -> Recorded<usize> {
        self.number.ok_or(Mistake::Earlier)
    }

    /// The node of the value that the variable has when a launch starts.
    pub(super) fn first_read(self) -> Recorded<NodeId> {
        Ok(self.graph.state.borrow().bindings[self.number()?].first_read)
    }

    /// Marks the variable as belonging to `owner`. If it has another, the mistake gives `reason`.
    pub(crate) fn claim(self, owner: Owner, reason: &str) -> Recorded<()> {
        let claimed = *self.graph.state.borrow_mut().bindings[self.number()?].owner.get_or_insert(owner);
        if claimed == owner {
            return Ok(());
        }
        Err(Mistake::name(&self.name(), reason))
    }
}

impl fmt::Debug for Var<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Var({:?}: {}{:?})", self.name(), self.dtype(), self.shape())
    }
}
