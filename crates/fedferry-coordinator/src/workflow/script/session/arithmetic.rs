//! A script's arithmetic. Each operation is checked at once, and worked out only when its values are needed.

use fedferry_job::spec::{Patterns, Role};
use fedferry_job::support::a_few;
use fedferry_pipe::workflow::wire::{Operator, Reply, Term};
use fedferry_tensor::{Error, Model, Operand, Operation};

use super::Session;
use crate::workflow::script::failure::{Failure, Outcome};
use crate::workflow::script::journal::Learnt;
use crate::workflow::script::node::{Content, Id, Node};

/// The operands of a longer formula are written to files first. Otherwise a loop could nest one without end.
const MAX_OPERATIONS: usize = 32;

impl Session {
    /// What `build` makes of the models of `operands`. `id` must follow from all that decides its values.
    pub(super) fn derive(
        &mut self,
        id: Id,
        operands: &[Node],
        build: impl FnOnce(&[Model]) -> Result<Model, Error>,
    ) -> Outcome<Node> {
        self.unless_refused(&id.clone(), |session| {
            if let Some(stored) = session.store.find(&id) {
                return Ok(stored);
            }
            if operands.iter().any(Node::is_gone) {
                return Ok(Node::new(id, Content::Gone));
            }
            let operations = || operands.iter().map(Node::operations).sum::<usize>();
            if operations() > MAX_OPERATIONS {
                // One operation on stored models, such as a site's result, gains nothing by it.
                for operand in operands.iter().filter(|it| it.operations() > 1) {
                    session.store.settle(operand)?;
                }
                session.store.sweep(&session.held_nodes());
            }
            let models = operands.iter().map(Node::model);
            let formula = Content::Formula {
                model: build(&models.collect::<Outcome<Vec<_>>>()?)?,
                operations: 1 + operations().min(MAX_OPERATIONS),
            };
            Ok(Node::new(id, formula))
        })
    }

    fn apply(
        &mut self,
        operation: &str,
        operands: &[Node],
        build: impl FnOnce(&[Model]) -> Result<Model, Error>,
    ) -> Outcome<Node> {
        self.derive(Id::made_by(operation, operands), operands, build)
    }

    pub(super) fn calculate(
        &mut self,
        left: Term,
        operator: Operator,
        right: Term,
    ) -> Outcome<Node> {
        let (sign, operation) = match operator {
            Operator::Add => ('+', Operation::Add),
            Operator::Subtract => ('-', Operation::Subtract),
            Operator::Multiply => ('*', Operation::Multiply),
            Operator::Divide => ('/', Operation::Divide),
        };
        let mut operands = Vec::new();
        let mut written = |term: &Term| match term {
            Term::Model(number) => self.node(*number).map(|node| {
                operands.push(node);
                "model".to_owned()
            }),
            Term::Number(number) => Ok(format!("{:016x}", number.to_bits())),
        };
        let name = format!("{} {sign} {}", written(&left)?, written(&right)?);
        self.apply(&name, &operands, |models| {
            let mut models = models.iter();
            let [left, right] = [left, right].map(|term| match term {
                Term::Number(number) => Some(Operand::Number(number)),
                Term::Model(_) => models.next().map(Operand::from),
            });
            let lacking = || Error::Invalid("an operand is missing".into());
            Model::calculate(
                left.ok_or_else(lacking)?,
                operation,
                right.ok_or_else(lacking)?,
            )
        })
    }

    pub(super) fn square_root(&mut self, node: Node) -> Outcome<Node> {
        self.apply("sqrt", &[node], |models| models[0].sqrt())
    }

    pub(super) fn zeros_like(&mut self, node: Node) -> Outcome<Node> {
        self.apply("zeros", &[node], |models| models[0].zeros_like())
    }

    pub(super) fn select(&mut self, node: Node, texts: Vec<String>) -> Outcome<Node> {
        let operation = format!("select {}", Id::of(&texts));
        let patterns = Patterns::try_from(texts).map_err(Failure::invalid)?;
        self.apply(&operation, &[node], |models| {
            let tensors = models[0].layout().tensors().iter();
            let names: Vec<_> = tensors.map(|tensor| tensor.name.as_str()).collect();
            match patterns.first_without_match(&names) {
                None if patterns.is_empty() => Err(Error::Invalid("select needs a pattern".into())),
                None => models[0].select(|tensor| patterns.matches(&tensor.name)),
                Some(pattern) => Err(Error::Invalid(format!(
                    "{pattern:?} matches no tensor of the model. A pattern must match a whole name, and * stands for any text. The names are {}",
                    a_few(names.iter().map(|name| format!("{name:?}")))
                ))),
            }
        })
    }

    /// `node` as it travels and is saved: in the types of the job's model, and with that one's metadata.
    pub(super) fn as_main(&mut self, node: &Node) -> Outcome<Node> {
        let study = self.recorder.study.clone();
        let like = study.part(Role::Shared).layout();
        let is_so_already = |model: Model| {
            let mut tensors = model.layout().tensors().iter();
            tensors.all(|ours| {
                like.tensor(&ours.name)
                    .is_none_or(|it| it.dtype == ours.dtype)
            }) && model.layout().metadata() == like.metadata()
        };
        if like.tensors().is_empty() || node.model().is_ok_and(is_so_already) {
            return Ok(node.clone());
        }
        self.apply("main", std::slice::from_ref(node), |models| {
            models[0].with_types_of(like)?.with_metadata_of(like)
        })
    }

    pub(super) fn norm(&mut self, node: Node) -> Outcome<Reply> {
        self.measure("norm", &[node], |models| models[0].norm())
    }

    pub(super) fn dot(&mut self, left: Node, right: Node) -> Outcome<Reply> {
        self.measure("dot", &[left, right], |models| models[0].dot(&models[1]))
    }

    fn measure(
        &mut self,
        operation: &str,
        operands: &[Node],
        reduce: impl FnOnce(&[Model]) -> Result<f64, Error>,
    ) -> Outcome<Reply> {
        let id = Id::made_by(operation, operands);
        if let Some(Learnt::Number(bits)) = self.journal.recall(&id) {
            return Ok(Reply::Number(f64::from_bits(*bits)));
        }
        let is_new = self.journal.recall(&id).is_none();
        if is_new && self.journal.is_replaying() && operands.iter().any(Node::is_gone) {
            return Ok(Reply::Gone(format!(
                "this {operation} is unknown: the workflow did not ask for it before its step {} when that first ran, and its model is no longer on disk. It can only be logged; use it from a later round on, or undo the change",
                self.journal.steps()
            )));
        }
        let number = self.unless_refused(&id, |_| {
            let models = operands.iter().map(Node::model);
            let models = models.collect::<Outcome<Vec<_>>>()?;
            let number = reduce(&models)?;
            models.iter().try_for_each(Model::check_unchanged)?;
            Ok(number)
        })?;
        self.journal.learn(id, Learnt::Number(number.to_bits()))?;
        Ok(Reply::Number(number))
    }
}
