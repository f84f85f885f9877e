//! The order of the tests: each GPU, its libraries, staged pairs, and direct pairs last.

use gpuwhy_cuda::OUT_OF_MEMORY;
use gpuwhy_evidence::{
    Evidence, FailureKind, FindingId, PeerAccess, Probe, ProbedGpu, ProbedPair, Quote, Skipped,
    Trial, TriedLibrary, Unfinished,
};

use super::child::{Answer, Worker};
use super::journal::Journal;
use super::lookout::Lookout;
use super::protocol::{Sight, Task};
use super::{Options, ProbeError, caution, libraries};

type Result<T> = std::result::Result<T, ProbeError>;

const KILLED: &str = "the process of the tests was killed, as when the host's memory runs out";

pub(crate) struct Campaign<'a> {
    pub options: &'a Options,
    pub show: &'a dyn Fn(String),
    /// Whether the kernel has logged a lockup since the probe began.
    pub has_locked_up: &'a mut dyn FnMut() -> bool,
    pub lookout: Lookout,
    pub worker: Worker,
    /// Present when there are GPUs to test.
    pub journal: Option<Journal>,
    pub evidence: Evidence,
    pub probe: Probe,
}

fn skipped(reason: String) -> Trial {
    Trial { skipped: Some(reason), ..Trial::default() }
}

impl Campaign<'_> {
    pub(crate) fn run(mut self, libraries: &[TriedLibrary]) -> Result<(Evidence, Probe)> {
        let tested = if self.journal.is_some() { self.test_all(libraries) } else { Ok(()) };
        self.worker.dismiss();
        self.journal.take().into_iter().for_each(|journal| journal.close(self.worker.is_stuck));
        tested?;
        self.read_data()?;
        Ok((self.evidence, self.probe))
    }

    fn test_all(&mut self, libraries: &[TriedLibrary]) -> Result<()> {
        self.survey()?;
        let load_seconds = self.options.load_seconds;
        for gpu in 0..self.probe.gpus.len() {
            self.look_if_due()?;
            let objection = caution::against_gpu(&self.probe, &self.probe.gpus[gpu], self.options);
            self.probe.gpus[gpu].tests =
                self.attempt(Task::Gpu { gpu, load_seconds }, objection)?;
            // A job that began meanwhile has slowed those tests.
            self.look()?;
        }
        for library in libraries {
            self.start_everywhere(library)?;
        }
        self.test_pairs()
    }

    fn survey(&mut self) -> Result<()> {
        (self.show)("starting the driver".to_owned());
        let answer = self.ask(&Task::Survey)?;
        self.probe.driver = self.record(answer, "the driver", None);
        if self.probe.driver.failure.is_some() || self.probe.driver.skipped.is_some() {
            self.probe.gpus.clear();
            self.probe.pairs.clear();
        }
        Ok(())
    }

    /// A new worker always looks, since its driver numbers the GPUs anew.
    fn look_if_due(&mut self) -> Result<()> {
        if self.lookout.is_stale() || !self.worker.is_running() { self.look() } else { Ok(()) }
    }

    fn look(&mut self) -> Result<()> {
        if self.halt().is_some() {
            return Ok(());
        }
        let mut answer = self.ask(&Task::Look)?;
        answer.sights.drain(..).for_each(|sight| self.see(sight));
        let Some(failure) = &answer.trial.failure else { return Ok(()) };
        let reason = format!("the driver {}", failure.describe());
        self.lookout.stop(if answer.was_killed { KILLED } else { &reason });
        // After a test has failed, that test is the finding.
        if self.probe.trials().all(|trial| trial.failure.is_none()) {
            self.probe.driver.failure = self.record(answer, "the driver", None).failure;
        }
        Ok(())
    }

    /// Why nothing more is tested.
    fn halt(&mut self) -> Option<String> {
        if self.worker.is_stuck {
            self.lookout.stop("an earlier test is stuck in the driver");
        } else if (self.has_locked_up)() {
            self.lookout.stop("the kernel has just logged a lockup");
        }
        self.lookout.halt.clone()
    }

    fn start_everywhere(&mut self, library: &TriedLibrary) -> Result<()> {
        let mut objection = None;
        for gpu in 0..self.probe.gpus.len() {
            if self.probe.gpus[gpu].tests.is_sound() {
                self.look_if_due()?;
                let busy = caution::against_gpu(&self.probe, &self.probe.gpus[gpu], self.options);
                let task = Task::Library { gpu, library: library.clone() };
                let trial = self.attempt(task, busy.or(objection.clone()))?;
                if trial.failure.as_ref().is_some_and(|own| own.kind == FailureKind::Hang) {
                    objection = Some("it took too long on another GPU".to_owned());
                }
                self.probe.gpus[gpu]
                    .libraries
                    .push(Trial { library: Some(library.clone()), ..trial });
            }
        }
        Ok(())
    }

    fn test_pairs(&mut self) -> Result<()> {
        let mut order: Vec<usize> = (0..self.probe.pairs.len()).collect();
        order.sort_by_key(|at| caution::order(&self.probe.pairs[*at]));
        for (direct, &at) in
            [false, true].into_iter().flat_map(|way| order.iter().map(move |at| (way, at)))
        {
            if direct && self.probe.pairs[at].peer_access != Some(true) {
                continue;
            }
            self.look_if_due()?;
            let (evidence, probe, pair) = (&self.evidence, &self.probe, &self.probe.pairs[at]);
            let objection =
                caution::against_pair(probe, pair, self.lookout.job.as_deref(), self.options)
                    .or_else(|| {
                        caution::against_direct(evidence, probe, pair, self.options)
                            .filter(|_| direct)
                    });
            let task = Task::Pair { from: pair.from_cuda_index, to: pair.to_cuda_index, direct };
            let trial = self.attempt(task, objection)?;
            let pair = &mut self.probe.pairs[at];
            *if direct { &mut pair.direct } else { &mut pair.staged } = trial;
        }
        Ok(())
    }

    fn read_data(&mut self) -> Result<()> {
        let Some(folder) = &self.options.data else { return Ok(()) };
        (self.show)(format!("reading {}", folder.display()));
        let answer = self.ask(&Task::ReadData(folder.into()))?;
        self.worker.dismiss();
        let trial = self.record(answer, "the data", None);
        if let Some(cause) = trial.failure.map(|failure| failure.detail).or(trial.skipped) {
            let reason = format!("{}: {cause}", folder.display());
            self.evidence.skipped.push(Skipped::new(FindingId::IoBound, reason));
        }
        Ok(())
    }

    fn attempt(&mut self, task: Task, objection: Option<String>) -> Result<Trial> {
        if let Some(reason) = self.halt().or(objection) {
            return Ok(skipped(reason));
        }
        let (subject, entry) = self.entry(&task);
        (self.show)(entry.test.clone());
        if let Some(Err(error)) = self.journal.as_mut().map(|own| own.begin(entry, &self.evidence))
        {
            return Ok(skipped(format!("the journal could not be written ({error})")));
        }
        let answer = self.ask(&task)?;
        let library = if let Task::Library { library, .. } = &task { Some(library) } else { None };
        if library.is_none()
            && answer.status == Some(OUT_OF_MEMORY)
            && answer.trial.wrong.is_empty()
        {
            return Ok(skipped("there was not enough free memory".to_owned()));
        }
        Ok(self.record(answer, &subject, library))
    }

    /// Whom a task is about, and how the journal puts it.
    fn entry(&self, task: &Task) -> (String, Unfinished) {
        let label = |gpu: usize| self.probe.gpus[gpu].label();
        let (gpus, test, direct) = match *task {
            Task::Gpu { gpu, .. } => (vec![gpu], format!("the tests of {}", label(gpu)), false),
            Task::Library { gpu, ref library } => {
                (vec![gpu], format!("the start of {} on {}", library.api, label(gpu)), false)
            }
            Task::Pair { from, to, direct } => {
                let way = if direct { "direct" } else { "staged" };
                (
                    vec![from, to],
                    format!("{way} copies from {} to {}", label(from), label(to)),
                    direct,
                )
            }
            Task::Survey | Task::Look | Task::ReadData(_) => Default::default(),
        };
        let subject = gpus.iter().map(|gpu| label(*gpu)).collect::<Vec<_>>().join(" to ");
        let addresses = gpus.iter().filter_map(|gpu| self.probe.gpus[*gpu].address).collect();
        (subject, Unfinished { test, addresses, direct, ..Unfinished::default() })
    }

    fn ask(&mut self, task: &Task) -> Result<Answer> {
        let answer = self.worker.ask(task).map_err(ProbeError::Worker)?;
        self.worker
            .interruption
            .map_or(Ok(answer), |signal| Err(ProbeError::Interrupted { signal }))
    }

    fn record(&mut self, answer: Answer, subject: &str, library: Option<&TriedLibrary>) -> Trial {
        let Answer { mut trial, sights, status, was_killed } = answer;
        sights.into_iter().for_each(|sight| self.see(sight));
        if was_killed && trial.wrong.is_empty() {
            return skipped(KILLED.to_owned());
        }
        if let Some((failure, status)) = trial.failure.as_mut().zip(status) {
            // After a restart, a library's task begins with a context.
            let library = library.filter(|own| failure.step.contains(&own.api.to_string()));
            let mut error = libraries::error(library, status, Quote::default());
            failure.detail = error.to_string();
            error.quote = failure.quote(subject);
            error.at_start = failure.at_start;
            if failure.at_start {
                self.evidence.add_error(error.clone());
            }
            failure.error = Some(error);
        }
        trial
    }

    fn see(&mut self, sight: Sight) {
        match sight {
            Sight::Gpu(gpu) => self.add_gpu(*gpu),
            Sight::PeerAccess { from, to, possible } => self.add_pair(from, to, possible),
            Sight::UnderLoad(readings) => self.evidence.add_gpu(*readings),
            Sight::Users { offered, hidden } => {
                self.lookout.note(&offered, &hidden, &self.evidence, &mut self.probe);
            }
            Sight::Data(data) => self.probe.data = Some(data),
        }
    }

    /// CUDA and NVML number the GPUs differently, and only the address joins them.
    fn add_gpu(&mut self, mut gpu: ProbedGpu) {
        let is_it =
            |known: &&gpuwhy_evidence::Gpu| gpu.address.is_some() && known.address == gpu.address;
        if let Some(known) = self.evidence.gpus.iter().find(is_it) {
            gpu.index = known.index;
            gpu.partial |= known.mig == Some(true);
        }
        self.probe.gpus.push(gpu);
    }

    fn add_pair(&mut self, from: usize, to: usize, possible: bool) {
        let Some((a, b)) = self.probe.gpus.get(from).zip(self.probe.gpus.get(to)) else { return };
        if let Some((from, to)) = a.index.zip(b.index).filter(|(from, to)| from != to) {
            let text =
                format!("GPU {from} {} access GPU {to}", if possible { "can" } else { "cannot" });
            let quote = Quote::new("cuDeviceCanAccessPeer", text);
            self.evidence.add_access(PeerAccess { from, to, possible, quote });
        }
        self.probe.pairs.push(ProbedPair {
            from_cuda_index: from,
            to_cuda_index: to,
            route: (self.options.route)(&self.evidence, a, b),
            peer_access: Some(possible),
            ..ProbedPair::default()
        });
    }
}
