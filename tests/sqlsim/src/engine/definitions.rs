//! Statements that change the catalog.

use super::locks::Mode;
use super::security::Policy;
use super::storage::Alias;
use super::{Database, Session};
use crate::data::{Result, error, unsupported};
use crate::syntax::Statement;

impl Session {
    pub fn alter_catalog(&mut self, statement: &Statement) -> Result<()> {
        match statement {
            Statement::CreateTable(name, definition) => self.create_table(name, definition),
            Statement::AlterTable(name, alteration, text) => self.alter_table(self.find(name)?, alteration, text),
            Statement::DropTable(name, true) if self.find(name).is_err() => Ok(()),
            Statement::DropTable(name, _) => self.find(name).and_then(|id| {
                self.lock_table(id, Mode::Schema)?;
                self.define(|database| {
                    database.drop_instances(|instance| instance.source == id);
                    database.remove(id).map(drop).ok_or_else(|| error(3701, "Cannot drop the table."))
                })
            }),
            Statement::Truncate(name) => self.find(name).and_then(|id| {
                self.lock_table(id, Mode::Schema)?;
                self.define(|database| match database.cdc.tracks(id) {
                    true => {
                        Err(error(4711, "Cannot truncate the table because it is enabled for Change Data Capture."))
                    }
                    false => database.table(id).map(|table| table.rows.clear()),
                })
            }),
            Statement::Switch(from, to, text) => self.switch([self.find(from)?, self.find(to)?], text),
            Statement::CreateType(name, ty, nullable) => self.define(|database| {
                let id = 257 + database.aliases.len() as i64;
                database.aliases.push(Alias { id, name: name.clone(), ty: *ty, nullable: *nullable });
                Ok(())
            }),
            Statement::CreateEntraUser(name) if !self.federated => Err(error(
                33159,
                format!(
                    "Principal '{name}' could not be created. Only connections established with Active Directory \
                     accounts can create other Active Directory users."
                ),
            )),
            Statement::CreateEntraUser(name) => {
                self.require_owner()?;
                self.server.state.write().logins.entry(name.to_lowercase()).or_default();
                self.alter_catalog(&Statement::CreatePrincipal(name.clone(), Some(name.clone())))
            }
            Statement::CreateSchema(name) => self.define(|database| Ok(_ = database.schemas.push_mut(name.clone()))),
            Statement::AddFilegroup(name) => self.define(|database| Ok(_ = database.filegroups.push_mut(name.clone()))),
            Statement::AddFile(filegroup) => self.define(|database| {
                let at = database.filegroups.iter().position(|name| name == filegroup.as_deref().unwrap_or("PRIMARY"));
                Ok(_ = database.files.push_mut(at.ok_or_else(|| error(5014, "The filegroup does not exist."))?))
            }),
            Statement::CreatePrincipal(_, Some(login))
                if !self.server.state.read().logins.contains_key(&login.to_lowercase()) =>
            {
                Err(error(15007, format!("'{login}' is not a valid login or you do not have permission.")))
            }
            Statement::CreatePrincipal(name, login) => {
                self.define(|database| match database.security.principal_id(name) {
                    Some(_) => Err(error(
                        15023,
                        format!("User, group, or role '{name}' already exists in the current database."),
                    )),
                    None => Ok(_ = database
                        .security
                        .principals
                        .push_mut((name.to_lowercase(), login.as_ref().map(|login| login.to_lowercase())))),
                })
            }
            Statement::AddMember(role, user) => self.define(|database| {
                Ok(_ = database.security.members.insert((role.to_lowercase(), user.to_lowercase())))
            }),
            Statement::CreatePolicy(name, table, on) => {
                let policy =
                    Policy { id: self.server.next_id(), name: name.clone(), table: self.find(table)?, on: *on };
                self.define(|database| {
                    database.security.policies.push(policy);
                    Ok(())
                })
            }
            Statement::Grant { permissions, on, to, revoke } => self.grant(permissions, on, to, *revoke),
            _ if self.login != "sa" => Err(error(262, "Permission denied in database 'master'.")),
            _ => self.alter_server(statement),
        }
    }

    fn alter_server(&self, statement: &Statement) -> Result<()> {
        let mut state = self.server.state.write();
        match statement {
            Statement::CreateDatabase(name, _) if state.databases.contains_key(&name.to_lowercase()) => {
                return Err(error(1801, format!("Database '{name}' already exists.")));
            }
            Statement::CreateDatabase(name, collation) => {
                let database = Database {
                    collation: *collation,
                    ..Database::new(self.server.next_id(), name, self.server.getdate())
                };
                state.databases.insert(name.to_lowercase(), database);
            }
            Statement::ReadVersions(name, on) => {
                let name = if name.eq_ignore_ascii_case("current") { &self.database } else { name };
                let database = state.databases.get_mut(&name.to_lowercase());
                database.ok_or_else(|| error(5011, format!("The database '{name}' does not exist.")))?.reads_versions =
                    *on;
            }
            Statement::SetPassword(name, _) | Statement::EnableLogin(name, _)
                if !state.logins.contains_key(&name.to_lowercase()) =>
            {
                return Err(error(15151, format!("Cannot alter the login '{name}', because it does not exist.")));
            }
            Statement::SetPassword(name, password) => {
                _ = state.logins.insert(name.to_lowercase(), Some(password.clone()))
            }
            Statement::EnableLogin(name, true) => _ = state.disabled_logins.remove(&name.to_lowercase()),
            Statement::EnableLogin(name, false) => _ = state.disabled_logins.insert(name.to_lowercase()),
            Statement::DropDatabase(name) => _ = state.databases.remove(&name.to_lowercase()),
            Statement::CreateLogin(name, password) => _ = state.logins.insert(name.to_lowercase(), password.clone()),
            Statement::Backup(name, file) => {
                let copy = state
                    .databases
                    .get(&name.to_lowercase())
                    .cloned()
                    .ok_or_else(|| error(911, format!("Database '{name}' does not exist.")))?;
                state.backups.insert(file.clone(), copy);
            }
            // The log goes back with the data, so its LSNs get used again.
            Statement::Restore(name, file) => {
                let copy = state
                    .backups
                    .get(file)
                    .cloned()
                    .ok_or_else(|| error(3201, format!("Cannot open backup device '{file}'.")))?;
                let mut restored = Database { version: self.server.next_id(), ..copy };
                restored.fork();
                state.databases.insert(name.to_lowercase(), restored);
                self.server
                    .sockets
                    .lock()
                    .iter()
                    .filter(|(id, _)| **id != self.id)
                    .for_each(|(_, link)| _ = link.socket.shutdown(std::net::Shutdown::Both));
            }
            _ => return Err(unsupported("this statement")),
        }
        Ok(())
    }
}
