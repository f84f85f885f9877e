//! The kernel's log since boot, read with the parsers for pasted text.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};

use gpuwhy_evidence::{Evidence, FindingId, MessageKind, Skipped};
use rustix::fs::{Mode, OFlags};

use gpuwhy_evidence::Snapshots;
use gpuwhy_logs as text;
use gpuwhy_sys::Machine;

const MAX_LOG_BYTES: usize = 32 << 20;

pub fn gather(machine: &Machine) -> Evidence {
    if !machine.has_kernel_log {
        return unread("--no-kernel-log was given");
    }
    parse(machine, open(machine).and_then(|log| read_records(&log)))
}

/// The lines that are logged from now on.
pub struct Tail {
    log: io::Result<File>,
    bytes: usize,
    found: Evidence,
}

impl Tail {
    pub fn start(machine: &Machine) -> Self {
        let log = open(machine).and_then(|mut log| log.seek(SeekFrom::End(0)).map(|_| log));
        Self { log, bytes: 0, found: Evidence::default() }
    }

    pub fn so_far(&mut self, machine: &Machine) -> &Evidence {
        let log = self.log.as_ref().ok().filter(|_| self.bytes < MAX_LOG_BYTES);
        if let Some(new) = log.and_then(|log| read_records(log).ok()).filter(|new| !new.is_empty())
        {
            self.bytes += new.len();
            self.found.merge(parse(machine, Ok(new)));
        }
        &self.found
    }

    pub fn finish(mut self, machine: &Machine) -> Evidence {
        self.found.merge(parse(machine, self.log.and_then(|log| read_records(&log))));
        self.found
    }
}

fn unread(reason: &str) -> Evidence {
    let skipped =
        [FindingId::XidError, FindingId::SoftLockup].map(|check| Skipped::new(check, reason));
    Evidence { skipped: skipped.into(), ..Evidence::default() }
}

fn parse(machine: &Machine, records: io::Result<String>) -> Evidence {
    let records = match records {
        Ok(records) => records,
        Err(error) => {
            let reason = format!(
                "the kernel log cannot be read here ({}); run `sudo dmesg | gpuwhy explain -` on the host",
                error.kind()
            );
            return unread(&reason);
        }
    };
    let entries: Vec<(f64, &str)> = records.lines().filter_map(entry).collect();
    let log: String =
        entries.iter().map(|(_, message)| message.replace(r"\x0a", "\n") + "\n").collect();
    let mut snapshots = Snapshots::default();
    // Reading from memory cannot fail.
    drop(text::read("kernel log", log.as_bytes(), &mut snapshots));
    let found = snapshots.finish().swap_remove(0);

    let mut evidence = Evidence {
        xids: found.xids,
        iommu_faults: found.iommu_faults,
        messages: found.messages,
        ..Evidence::default()
    };
    evidence.driver.logged_version = found.driver.logged_version;
    let uptime = machine.uptime_seconds();
    let latest_lockup =
        entries.iter().rfind(|(_, message)| message.to_lowercase().contains(" lockup"));
    if let Some((now, (seconds, _))) = uptime.zip(latest_lockup) {
        for lockup in
            evidence.messages.iter_mut().filter(|message| message.kind == MessageKind::Lockup)
        {
            lockup.fields.insert("age_seconds".to_owned(), ((now - seconds) as u64).to_string());
        }
    }
    for (seconds, message) in entries {
        let Some((before, rest)) = message.split_once("Xid (") else { continue };
        let logged = text::parse_xid(rest, before.ends_with('S'));
        if let Some(xid) = evidence
            .xids
            .iter_mut()
            .find(|xid| logged.as_ref().is_some_and(|logged| xid.is_like(logged)))
        {
            xid.age_seconds = uptime.map(|now| (now - seconds) as u64);
        }
    }
    evidence
}

/// `priority,sequence,microseconds,flags;message`
fn entry(record: &str) -> Option<(f64, &str)> {
    let (header, message) = record.split_once(';')?;
    Some((header.split(',').nth(2)?.parse::<f64>().ok()? / 1e6, message))
}

fn open(machine: &Machine) -> io::Result<File> {
    let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::CLOEXEC;
    let open = || rustix::fs::open(machine.path("/dev/kmsg"), flags, Mode::empty()).map(File::from);
    match open()?.read(&mut [0; 8192]) {
        // Some containers put /dev/null here.
        Ok(0) => Err(io::ErrorKind::NotFound.into()),
        _ => Ok(open()?),
    }
}

fn read_records(mut log: &File) -> io::Result<String> {
    let (mut records, mut record) = (Vec::new(), [0; 8192]);
    while records.len() < MAX_LOG_BYTES {
        match log.read(&mut record) {
            Ok(0) => break,
            Ok(length) => records.extend_from_slice(&record[..length]),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => break,
            // Records were overwritten while they were being read; the next read goes on after them.
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => {}
            Err(error) => return Err(error),
        }
    }
    Ok(String::from_utf8_lossy(&records).into_owned())
}
