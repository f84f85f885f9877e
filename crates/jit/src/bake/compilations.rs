//! The compilations that all the files need, each done once.

use std::collections::{BTreeSet, HashMap};
use std::ops::Range;
use std::sync::OnceLock;

use anyhow::{Context, Result, anyhow};
use gpuwhy_evidence::{Arch, Assembler};
use gpuwhy_fatbin::{Container, Entry, Keeper, write};

use super::ptxas::{self, Failure};
use crate::queue::Queue;
use crate::{Limits, Progress, Scratch, Spool};

struct Order {
    container: Container,
    ptx: Entry,
    target: Arch,
    assembler: Assembler,
    /// The new entry in the spool, or why there is none.
    result: OnceLock<Result<Range<u64>, String>>,
}

pub(crate) struct Compilations {
    pub spool: Spool,
    orders: Vec<Order>,
    numbers: HashMap<(Option<Range<u64>>, Arch, String), usize>,
}

impl Compilations {
    pub(crate) fn new(spool: Spool) -> Self {
        Self { spool, orders: Vec::new(), numbers: HashMap::new() }
    }

    /// Returns the number under which the result will be.
    pub(crate) fn order(
        &mut self,
        container: &Container,
        ptx: Entry,
        target: Arch,
        assembler: &Assembler,
    ) -> usize {
        let key = (container.kept.clone(), target, assembler.path.clone());
        *self.numbers.entry(key).or_insert_with(|| {
            let (container, assembler) = (container.clone(), assembler.clone());
            self.orders.push(Order { container, ptx, target, assembler, result: OnceLock::new() });
            self.orders.len() - 1
        })
    }

    pub(crate) fn assemblers(&self) -> Vec<Assembler> {
        let all: BTreeSet<_> = self.orders.iter().map(|order| order.assembler.clone()).collect();
        all.into_iter().collect()
    }

    pub(crate) fn result(&self, number: usize) -> Result<Range<u64>> {
        let result = self.orders[number].result.get().context("it was not compiled")?;
        result.clone().map_err(|reason| anyhow!(reason))
    }

    pub(crate) fn run(&self, limits: Limits, progress: &Progress) -> Result<()> {
        if self.orders.is_empty() {
            return Ok(());
        }
        let (scratch, sizes) =
            (Scratch::temporary()?, || self.orders.iter().map(|own| own.ptx.bytes));
        progress.expect(sizes());
        let queue = Queue::new(sizes(), limits.memory_bytes, progress);
        let work = |worker: usize| {
            while let Some(mut turn) = queue.take() {
                let order = &self.orders[turn.number()];
                let result = match self.compile(order, &scratch.path(worker.to_string())) {
                    Err(Failure::Killed) if turn.retry_alone() => continue,
                    Err(Failure::Killed) => {
                        Err("ptxas was killed, perhaps for lack of memory".into())
                    }
                    Err(Failure::Other(error)) => Err(format!("{error:#}")),
                    Ok(entry) => Ok(entry),
                };
                order.result.get_or_init(|| result);
            }
        };
        std::thread::scope(|scope| {
            // One that cannot start leaves its share to the rest.
            for worker in 1..limits.jobs.min(self.orders.len()) {
                drop(std::thread::Builder::new().spawn_scoped(scope, move || work(worker)));
            }
            work(0);
        });
        Ok(())
    }

    fn compile(&self, order: &Order, folder: &std::path::Path) -> Result<Range<u64>, Failure> {
        let ptx = self.spool.ptx(&order.container, &order.ptx).map_err(Failure::Other)?;
        let cubin = ptxas::assemble(&order.assembler, &ptx, order.target, folder)?;
        let entry = write::cubin_entry(&cubin, order.target.number, order.ptx.suffix, ptx.is_debug)
            .with_context(|| format!("what ptxas wrote is no whole cubin for {}", order.target));
        entry.and_then(|entry| Ok(self.spool.keep(&entry)?)).map_err(Failure::Other)
    }
}
