//! Runs statements. An error ends the batch.

use super::locks::DEADLOCK;
use super::{Database, Output, Session};
use crate::data::{Base, DAY, Result, Type, Value, convert, error};
use crate::query::Compiler;
use crate::syntax::{Call, Expr, Query, Statement, parse_batch, parse_parameters};

/// A procedure's arguments, by name or by position.
pub struct Arguments(pub Vec<(Option<String>, Type, Value)>);

impl Arguments {
    /// In the order of `names`. One that is not given is NULL.
    pub fn bind<const N: usize>(&self, names: [&str; N]) -> Result<[Value; N]> {
        let mut values = std::array::from_fn(|_| Value::Null);
        for (position, (name, _, value)) in self.0.iter().enumerate() {
            let at = name.as_ref().map_or(Some(position).filter(|&at| at < N), |name| {
                names.iter().position(|known| name[1..] == **known)
            });
            values[at.ok_or_else(|| {
                error(
                    8145,
                    format!("{} is not a parameter of the procedure.", name.as_deref().unwrap_or("An argument")),
                )
            })?] = value.clone();
        }
        Ok(values)
    }
}

impl Session {
    /// The variables are the batch's own.
    pub fn run_batch(
        &mut self,
        text: &str,
        variables: Vec<(String, (Type, Value))>,
        output: &mut dyn Output,
    ) -> Result<()> {
        let statements = parse_batch(text)?;
        let outer = std::mem::replace(&mut self.variables, variables.into_iter().collect());
        let outcome = statements.iter().try_for_each(|statement| self.run(statement, output));
        self.variables = outer;
        outcome
    }

    pub fn run_parameterised(
        &mut self,
        text: &str,
        declarations: &str,
        arguments: &[(Option<String>, Type, Value)],
        output: &mut dyn Output,
    ) -> Result<()> {
        let mut variables = Vec::new();
        for (position, (name, ty)) in parse_parameters(declarations)?.into_iter().enumerate() {
            let given =
                arguments.iter().find(|argument| argument.0.as_ref() == Some(&name)).or(arguments.get(position));
            let (_, from, value) = given.ok_or_else(|| {
                error(8178, format!("The parameterized query expects the parameter '{name}', which was not supplied."))
            })?;
            variables.push((name, (ty, convert(value.clone(), *from, ty, None)?)));
        }
        // Options set inside last only for the call.
        let options = (self.options.clone(), self.locking);
        self.run_batch(text, variables, output).inspect(|()| (self.options, self.locking) = options)
    }

    fn holds(&self, test: &Expr) -> Result<bool> {
        Ok(self.evaluate(test)?.1 == Value::Int(1))
    }

    fn set(&mut self, name: &str, (from, value): (Type, Value)) -> Result<()> {
        let ty = self.variable(name)?.0;
        self.variables.insert(name.into(), (ty, convert(value, from, ty, None)?));
        Ok(())
    }

    fn run(&mut self, statement: &Statement, output: &mut dyn Output) -> Result<()> {
        let outcome = self.perform(statement, output);
        if outcome.as_ref().is_err_and(|failure| failure.number == DEADLOCK) {
            self.end_transaction();
        }
        if self.transaction.depth > 0
            || matches!(statement, Statement::Block(_) | Statement::Declare(..) | Statement::Assign(..))
        {
            return outcome;
        }
        outcome.and_then(|()| self.apply()).inspect(|()| self.end_transaction()).inspect_err(|_| self.end_transaction())
    }

    fn count(&mut self, rows: usize, output: &mut dyn Output) {
        self.row_count = rows;
        output.done(rows, !self.is_on("nocount"));
    }

    fn perform(&mut self, statement: &Statement, output: &mut dyn Output) -> Result<()> {
        match statement {
            Statement::Nothing => {}
            Statement::Block(all) => all.iter().try_for_each(|statement| self.run(statement, output))?,
            Statement::If(test, then, _) if self.holds(test)? => self.run(then, output)?,
            Statement::If(_, _, otherwise) => otherwise.iter().try_for_each(|statement| self.run(statement, output))?,
            Statement::While(test, body) => {
                while self.holds(test)? {
                    self.run(body, output)?;
                }
            }
            Statement::Declare(name, ty, value) => {
                self.variables.insert(name.clone(), (*ty, Value::Null));
                value.iter().try_for_each(|value| self.set(name, self.evaluate(value)?))?;
            }
            Statement::Assign(name, value) => self.set(name, self.evaluate(value)?)?,
            Statement::Set(option, on) => {
                self.options.retain(|known| known != option);
                self.options.extend(on.then(|| option.clone()));
            }
            Statement::Isolate(level) => self.locking.isolation = *level,
            Statement::LockTimeout(millis) => {
                self.locking.timeout = (*millis).try_into().ok().map(std::time::Duration::from_millis)
            }
            Statement::DeadlockPriority(priority) => self.locking.priority = *priority,
            Statement::Use(name)
                if self.remote && self.server.settings.read().edition == 5 && name.to_lowercase() != self.database =>
            {
                return Err(error(40508, "USE statement is not supported to switch between databases."));
            }
            Statement::Use(name) => output.database_changed(&self.apply().and_then(|()| self.enter(name))?),
            Statement::Wait(delay) => {
                if let Value::Moment(time) =
                    self.evaluate(&Expr::Cast(delay.clone().into(), Base::Time.into(), None))?.1
                {
                    std::thread::sleep(std::time::Duration::from_nanos((time.ticks % DAY * 100) as u64));
                }
            }
            Statement::Begin => self.transaction.depth += 1,
            Statement::Commit | Statement::Rollback(_) if self.transaction.depth == 0 => {
                return Err(error(
                    if matches!(statement, Statement::Commit) { 3902 } else { 3903 },
                    "The request has no corresponding BEGIN TRANSACTION.",
                ));
            }
            Statement::Commit => self.transaction.depth -= 1,
            Statement::Rollback(None) => self.end_transaction(),
            Statement::Rollback(Some(savepoint)) => self.roll_back_to(savepoint)?,
            Statement::Save(name) => self.save(name)?,
            Statement::Select(query) => {
                if self.is_on("implicit_transactions") && query.selects.iter().any(|select| !select.from.is_empty()) {
                    self.transaction.depth = self.transaction.depth.max(1);
                }
                self.select(query, output)?
            }
            Statement::Insert(table, columns, rows) => {
                self.insert(table, columns, rows).map(|rows| self.count(rows, output))?
            }
            Statement::Change { table, top, assignments, filter } => {
                self.change(table, top.as_ref(), assignments, filter.as_ref()).map(|rows| self.count(rows, output))?
            }
            Statement::Execute(call) => self.call(call, output)?,
            // Definitions are not transactional here, so what precedes one is made permanent first.
            definition => self.apply().and_then(|()| self.alter_catalog(definition))?,
        }
        Ok(())
    }

    fn select(&mut self, query: &Query, output: &mut dyn Output) -> Result<()> {
        let (plan, mut rows) = (Compiler::new(self).query(query)?, 0);
        if plan.fields.iter().all(|field| field.name.starts_with('@')) {
            let (last, fields) = (plan.first(&Vec::new(), usize::MAX)?.pop(), plan.fields.clone());
            drop(plan);
            return last
                .iter()
                .flat_map(|row| row.iter().zip(&fields))
                .try_for_each(|(value, field)| self.set(&field.name.to_lowercase(), (field.ty, value.clone())));
        }
        output.begin(&plan.fields)?;
        plan.run(&Vec::new(), &mut |values| output.row(values).map(|()| rows += 1).map(|()| true))?;
        drop(plan);
        self.count(rows, output);
        Ok(())
    }

    pub fn call(&mut self, call: &Call, output: &mut dyn Output) -> Result<()> {
        let arguments = call
            .arguments
            .iter()
            .map(|(name, expr)| self.evaluate(expr).map(|(ty, value)| (name.clone(), ty, value)))
            .collect::<Result<_>>()?;
        self.procedure(&call.procedure[call.procedure.len() - 1], arguments, output)
    }

    pub fn procedure(
        &mut self,
        name: &str,
        arguments: Vec<(Option<String>, Type, Value)>,
        output: &mut dyn Output,
    ) -> Result<()> {
        let (name, arguments) = (name.to_lowercase(), Arguments(arguments));
        let text = |at: usize| arguments.0.get(at).and_then(|argument| argument.2.text()).unwrap_or_default();
        let result = match &*name {
            "sp_executesql" => {
                return self.run_parameterised(&text(0), &text(1), arguments.0.get(2..).unwrap_or_default(), output);
            }
            "sp_unprepare" | "sp_changedbowner" => None,
            "sp_rename" => self.rename(&text(0), &text(1), &text(2)).map(|()| None)?,
            "sp_addtype" => {
                let ty = parse_parameters(&format!("type {}", text(1)))?[0].1;
                let alias = Statement::CreateType(text(0), ty, !text(2).eq_ignore_ascii_case("not null"));
                self.alter_catalog(&alias).map(|()| None)?
            }
            "sp_addrolemember" => self.alter_catalog(&Statement::AddMember(text(0), text(1))).map(|()| None)?,
            _ if name.starts_with("sp_cdc_") => self.apply().and_then(|()| self.cdc_procedure(&name, &arguments))?,
            _ => Some(self.read(|database: &Database| self.odbc_procedure(database, &name, &arguments))??),
        };
        let Some(result) = result else { return Ok(()) };
        output.begin(&result.fields())?;
        result.rows.values().try_for_each(|row| output.row(row))?;
        self.count(result.rows.len(), output);
        Ok(())
    }
}
