//! Turns kernels and copies, which overlap and arrive out of order, into time on the timeline.

use gpuwhy_profile_protocol::Work;

use crate::timeline::{Gpu, Span, Timeline};

/// An eager framework takes tens of microseconds for each launch. A longer gap is spent on
/// something else.
const LAUNCH_GAP_SECONDS: f64 = 200e-6;
/// Tracing pulls a graph's nodes apart by a few microseconds.
const GRAPH_GAP_SECONDS: f64 = 20e-6;

pub(crate) struct Operation {
    pub span: Span,
    pub work: Work,
    pub in_graph: bool,
    pub is_collective: bool,
}

/// `operations` are in order of their start.
pub(crate) fn add(operations: &[Operation], track: usize, timeline: &mut Timeline) {
    let is_kernel = |one: &Operation| matches!(one.work, Work::Kernel { .. });
    let is_direct = |one: &Operation| matches!(one.work, Work::Copy { pageable: false, .. });
    let mut cover = |measure: Gpu, is_wanted: &dyn Fn(&Operation) -> bool| {
        let spans = union(operations.iter().filter(|one| is_wanted(one)));
        spans.iter().for_each(|span| timeline.hold((track, measure), span.clone(), 1.0));
        spans
    };
    cover(Gpu::Kernels, &is_kernel);
    cover(Gpu::KernelsOrPageable, &|one| !is_direct(one));
    cover(Gpu::Computing, &|one| is_kernel(one) && !one.is_collective);
    for pair in cover(Gpu::AnyWork, &|_| true).windows(2) {
        if pair[1].start - pair[0].end < LAUNCH_GAP_SECONDS {
            timeline.hold((track, Gpu::LaunchGaps), pair[0].end..pair[1].start, 1.0);
        }
    }
    for Operation { span, work, .. } in operations {
        let mut count = |measure, amount| timeline.spread((track, measure), span.clone(), amount);
        let seconds = span.end - span.start;
        if let Work::Copy { bytes, to_host, .. } = *work {
            count(Gpu::CopyCount, 1.0);
            count(Gpu::CopyBytes, bytes as f64);
            count(Gpu::CopyTotal, seconds);
            count(Gpu::CopyToHostTotal, if to_host { seconds } else { 0.0 });
        } else {
            count(Gpu::KernelCount, 1.0);
            count(Gpu::KernelTotal, seconds);
        }
    }
}

fn union<'a>(operations: impl Iterator<Item = &'a Operation>) -> Vec<Span> {
    let mut spans: Vec<Span> = Vec::new();
    for Operation { span, in_graph, .. } in operations {
        let reach = if *in_graph { GRAPH_GAP_SECONDS } else { 0.0 };
        match spans.last_mut().filter(|last| span.start <= last.end + reach) {
            Some(last) => last.end = last.end.max(span.end),
            None => spans.push(span.clone()),
        }
    }
    spans
}

#[cfg(test)]
mod tests {
    use super::*;

    fn totals(operations: &[(Span, Work, bool)]) -> [u32; 4] {
        let operation = |(span, work, in_graph): &(Span, Work, bool)| Operation {
            span: span.start * 1e-6..span.end * 1e-6,
            work: *work,
            in_graph: *in_graph,
            is_collective: false,
        };
        let mut timeline = Timeline::default();
        add(&operations.iter().map(operation).collect::<Vec<_>>(), 0, &mut timeline);
        [Gpu::Kernels, Gpu::KernelsOrPageable, Gpu::AnyWork, Gpu::LaunchGaps]
            .map(|measure| (timeline.at((0, measure), 0) * 1e6).round() as u32)
    }

    const KERNEL: Work = Work::Kernel { name: 0 };

    #[test]
    fn overlapping_work_is_counted_once() {
        let copy = |pageable| Work::Copy { bytes: 1, to_host: false, pageable };
        let found = totals(&[
            (0.0..100.0, KERNEL, false),
            (50.0..120.0, KERNEL, false),
            (100.0..150.0, copy(true), false),
            (160.0..200.0, copy(false), false),
            (900.0..901.0, KERNEL, false),
        ]);
        assert_eq!(found, [121, 151, 191, 10]);
    }

    #[test]
    fn a_graph_has_no_launch_gaps() {
        let nodes = |in_graph| [(0.0..1.0, KERNEL, in_graph), (3.0..4.0, KERNEL, in_graph)];
        assert_eq!((totals(&nodes(true)), totals(&nodes(false))), ([4, 4, 4, 0], [2, 2, 2, 2]));
    }
}
