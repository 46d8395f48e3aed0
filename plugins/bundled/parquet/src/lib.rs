//! Each table's changelog as Parquet files, exactly once.
//!
//! Files are uploaded under names that no reader takes for Parquet, and moved into place once the
//! journal has committed them. So a file that a reader has seen is never changed or taken back.

use std::collections::BTreeMap;
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use bytesize::ByteSize;
use lake::fields::{self, Times};
use lake::files::{OpenFile, blame};
use lake::journal::Journal;
use lake::roll::Roll;
use lsnpipe_plugin::parquet::{Field, Line, Op};
use lsnpipe_plugin::{
    Batch, Delivery, Failure, Inspect, Inspection, Notice, Pace, Result, Resume, Sink, Sweep, Table, TablePlan, Value,
    objects,
};
use serde::Deserialize;

const COMMITS: &str = "_lsnpipe/commits";
const STAGED: &str = "_lsnpipe/staged";
const PARTITION: &str = "change_date";
const SECONDS_A_DAY: i64 = 86_400;

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
struct Config {
    roll_size: Option<ByteSize>,
    #[serde(default, with = "humantime_serde")]
    roll_time: Option<Duration>,
    #[serde(default)]
    times: Times,
}

/// Where each staged file goes, by its name.
type Moves = BTreeMap<String, String>;

#[derive(Default)]
struct Partition {
    files: Vec<OpenFile>,
    /// Each file's first `_seq`, which names it.
    firsts: Vec<i64>,
}

struct Parquet {
    times: Times,
    roll: Roll,
    journal: Option<Journal<Moves>>,
    /// By folder.
    partitions: BTreeMap<String, Partition>,
}

impl Sink for Parquet {
    type Config = Config;

    fn new(config: Config) -> Result<Self> {
        let roll = Roll::new(config.roll_size.map(|size| size.0), config.roll_time);
        Ok(Parquet { times: config.times, roll, journal: None, partitions: BTreeMap::new() })
    }

    fn open(&mut self, name: &str) -> Result<Resume> {
        let mut journal = Journal::<Moves>::read(COMMITS, name)?;
        let (mut moves, staged) = (std::mem::take(&mut journal.work), objects::names(STAGED)?);
        let (committed, abandoned): (Vec<_>, Vec<_>) = staged.into_iter().partition(|name| moves.contains_key(name));
        publish(committed.iter().filter_map(|name| moves.remove_entry(name)))?;
        // Once this succeeds, nothing that was listed before it can still be committed.
        journal.write()?;
        objects::remove(&Vec::from_iter(abandoned.iter().map(|name| format!("{STAGED}/{name}"))))?;
        Ok(self.journal.insert(journal).resume())
    }

    fn write(&mut self, delivery: &Delivery) -> Result<()> {
        let (batches, order) = (delivery.batches(), delivery.order());
        let tables: Vec<_> = batches.iter().map(|batch| batch.table()).collect();
        for (at, lines) in self.journal()?.changelog.lines(&batches, &tables, &order).into_iter().enumerate() {
            self.append(&batches[at], &tables[at], lines).map_err(|failure| blame(failure, at, &order))?;
            if batches[at].notice() == Some(Notice::SnapshotEnd) {
                self.roll.hurry();
            }
        }
        if self.roll.overflows() { self.stage() } else { Ok(()) }
    }

    fn commit(&mut self, receipt: &str) -> Result<()> {
        let began = Instant::now();
        self.stage()?;
        let journal = self.journal()?;
        journal.receipt = Some(receipt.into());
        journal.write()?;
        publish(std::mem::take(&mut journal.work).into_iter()).map(|()| self.roll.restart(began.elapsed()))
    }
}

fn publish(moves: impl Iterator<Item = (String, String)>) -> Result<()> {
    objects::rename(&Vec::from_iter(moves.map(|(name, path)| (format!("{STAGED}/{name}"), path))))
}

/// By the day of their commit, or today for those that have none.
fn by_day(batch: &Batch, lines: Vec<Line>) -> BTreeMap<i64, Vec<Line>> {
    let now = SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |since| since.as_secs() as i64);
    if lines.iter().all(|line| matches!(line.op, Op::Read | Op::Truncate)) {
        return BTreeMap::from([(now / SECONDS_A_DAY, lines)]);
    }
    let (origins, mut days) = (batch.origins(), BTreeMap::<_, Vec<_>>::new());
    for line in lines {
        let seconds = origins[line.row as usize].commit_time.map_or(now, |time| time.seconds);
        days.entry(seconds.div_euclid(SECONDS_A_DAY)).or_default().push(line);
    }
    days
}

impl Parquet {
    fn journal(&mut self) -> Result<&mut Journal<Moves>> {
        self.journal.as_mut().ok_or_else(|| Failure::fatal("the sink is not open"))
    }

    fn fields(&self, table: &Table) -> Result<Vec<Field>> {
        // Readers would show the folder's date in its place.
        fields::require_unused(table, PARTITION)?;
        fields::of_changelog(table, self.times)
    }

    fn append(&mut self, batch: &Batch, table: &Table, lines: Vec<Line>) -> Result<()> {
        if lines.is_empty() {
            return Ok(());
        }
        let fields = self.fields(table)?;
        for (day, lines) in by_day(batch, lines) {
            let folder = format!("{}/{PARTITION}={}", lake::label(&table.name), Value::Date(day as i32));
            let Partition { files, firsts } = self.partitions.entry(folder).or_default();
            let at = OpenFile::among(files, &fields)?;
            firsts.resize(files.len(), lines[0].sequence);
            files[at].append(batch, &lines, &mut self.roll)?;
        }
        Ok(())
    }

    fn stage(&mut self) -> Result<()> {
        let (partitions, mut uploads) = (std::mem::take(&mut self.partitions), Vec::new());
        let journal = self.journal()?;
        for (folder, Partition { files, firsts }) in partitions {
            for (open, first) in files.into_iter().zip(firsts) {
                // An instance that has been replaced has an older number, so it overwrites nothing.
                let name = format!("{}-{first}", journal.number);
                uploads.push((open.file, vec![format!("{STAGED}/{name}")]));
                journal.work.insert(name, format!("{folder}/{first}.parquet"));
            }
        }
        objects::upload(uploads).map(drop)
    }
}

impl Inspect for Parquet {
    fn inspect(&mut self, name: &str, tables: &[Batch]) -> Result<Inspection> {
        let receipt = match &self.journal {
            Some(journal) => journal.receipt.clone(),
            None => Journal::<Moves>::read(COMMITS, name)?.receipt,
        };
        let plan = |batch: &Batch| TablePlan {
            problem: self.fields(&batch.table()).err().map(|failure| failure.message),
            ..TablePlan::unknown()
        };
        Ok(Inspection { tracked: true, receipt, tables: tables.iter().map(plan).collect() })
    }
}

impl Sweep for Parquet {
    fn begin(&mut self, tables: &[Batch]) -> Result<()> {
        let table = tables[0].table();
        let line = self.journal()?.changelog.begin_resync(lake::label(&table.name), tables);
        self.append(&tables[0], &table, Vec::from_iter(line))
    }

    fn finish(&mut self, tables: &[Batch], delete: bool) -> Result<Option<String>> {
        let table = tables[0].table();
        let line = match self.journal()?.changelog.finish_resync(&lake::label(&table.name), tables, delete) {
            Ok(line) => line,
            Err(kept) => return Ok(Some(kept)),
        };
        self.append(&tables[0], &table, Vec::from_iter(line))?;
        self.roll.hurry();
        Ok(None)
    }
}

impl Pace for Parquet {
    fn due(&mut self) -> Result<bool> {
        Ok(self.roll.is_due())
    }
}

lsnpipe_plugin::export!(sink: Parquet, Inspect, Sweep, Pace);
