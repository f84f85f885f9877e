//! What follows from the descriptions, for a routine and for one call of it.

use std::fmt;

use strum::VariantArray;

use crate::routines::description;
use crate::{
    Call, Description, Extent, Family, Job, OPERANDS, Operand, Param, Routine, Selection, Side,
    Transpose, Triangle,
};

pub const ROUTINES: usize = {
    let (mut count, mut index) = (0, 0);
    while index < Family::VARIANTS.len() {
        count += description(Family::VARIANTS[index]).scalars.len();
        index += 1;
    }
    count
};

impl Routine {
    pub fn all() -> impl Iterator<Item = Self> {
        Family::VARIANTS.iter().flat_map(|&family| {
            description(family).scalars.iter().map(move |&scalar| Self { family, scalar })
        })
    }

    pub fn named(name: &str) -> Option<Self> {
        Self::all().find(|routine| routine.to_string().eq_ignore_ascii_case(name))
    }

    /// Its position in `all`.
    pub fn index(self) -> usize {
        Self::all().take_while(|routine| *routine != self).count()
    }

    #[inline]
    pub fn description(self) -> &'static Description {
        description(self.family)
    }

    /// In Fortran's order.
    pub fn params(self) -> impl Iterator<Item = Param> {
        let Description { params, real_params, .. } = self.description();
        let absent = match self.scalar.is_complex() {
            true => *real_params,
            false => &[Param::Rwork, Param::Lrwork],
        };
        params.iter().copied().filter(move |param| !absent.contains(param))
    }

    /// Whether `param`, which is `Alpha` or `Beta`, is passed as a real number.
    pub fn takes_real(self, param: Param) -> bool {
        !self.scalar.is_complex()
            || self.family.is_lapack()
            || self.family == Family::Herk
            || self.family == Family::Her2k && param == Param::Beta
    }

    /// m × n × k, or the like: a measure of the work that is cheap enough to compute for every call.
    #[inline]
    pub fn volume(self, given: [usize; 3], side: Side) -> u64 {
        let Description { dimensions, volume, .. } = self.description();
        let [m, n, k] = volume(dimensions(given, side));
        (m as u64).saturating_mul(n as u64).saturating_mul(k as u64)
    }
}

impl fmt::Display for Routine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Description { name, complex_name, .. } = self.description();
        let name = complex_name.filter(|_| self.scalar.is_complex()).unwrap_or(name);
        write!(f, "{}{name}", self.scalar.letter())
    }
}

impl Call {
    /// A call with the most common flags: left, upper, not transposed, with the usual vectors,
    /// alpha 1 and beta 0.
    #[inline]
    pub fn plain(routine: Routine, dimensions: [usize; 3]) -> Self {
        let call = Self {
            routine,
            side: Side::Left,
            triangle: Triangle::Upper,
            transpose: [Transpose::No; 2],
            unit_diagonal: false,
            jobs: routine.description().jobs.map(|letters| Job::of(letters[0])),
            selection: Selection::All,
            m: 0,
            n: 0,
            k: 0,
            alpha: Self::ONE,
            beta: Self::ZERO,
        };
        call.sized(dimensions)
    }

    /// Sets m, n and k. Those that the routine has no argument for are derived from the others.
    #[inline]
    pub fn sized(self, given: [usize; 3]) -> Self {
        let [m, n, k] = (self.routine.description().dimensions)(given, self.side);
        Self { m, n, k, ..self }
    }

    #[inline]
    pub fn operands(&self) -> [Operand; OPERANDS] {
        (self.routine.description().operands)(self)
    }

    /// `None` for an operand that the call does not use.
    pub fn extents(&self) -> [Option<Extent>; OPERANDS] {
        self.operands().map(Operand::extent)
    }

    pub fn element_bytes(&self, operand: usize) -> usize {
        self.operands()[operand].scalar(self.routine.scalar).bytes()
    }

    #[inline]
    pub fn volume(&self) -> u64 {
        self.routine.volume(self.dimensions(), self.side)
    }

    pub fn flops(&self) -> f64 {
        let real = (self.routine.description().flops)(self);
        if self.routine.scalar.is_complex() { 4.0 * real } else { real }
    }

    /// Uploaded plus downloaded.
    pub fn bytes_moved(&self) -> f64 {
        self.bytes(|operand| operand.read) + self.bytes(|operand| operand.written)
    }

    /// Of that part of each operand.
    pub fn bytes(&self, part: impl Fn(Operand) -> Option<Extent>) -> f64 {
        let bytes = |operand: Operand| {
            Some(part(operand)?.elements() * operand.scalar(self.routine.scalar).bytes() as f64)
        };
        self.operands().into_iter().filter_map(bytes).sum()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fortran::MAX_WORDS;

    #[test]
    fn routines_are_found_by_their_real_or_complex_names() {
        assert_eq!(Routine::all().count(), ROUTINES);
        assert_eq!(Routine::all().filter(|routine| !routine.family.is_lapack()).count(), 30);
        assert_eq!(Routine::named("DGEMM").map(Routine::index), Some(1));
        assert_eq!(Routine::named("zheevd").map(|routine| routine.family), Some(Family::Syevd));
        assert_eq!(["dhemm", "zsyevd", "sqrls"].map(Routine::named), [None; 3]);
    }

    #[test]
    fn every_operand_of_a_description_is_among_its_arguments() {
        for routine in Routine::all() {
            let call = Call::plain(routine, [7, 5, 3]);
            for (extent, [array, _]) in call.extents().into_iter().zip(Param::OPERANDS) {
                assert!(extent.is_none() || routine.params().any(|p| p == array), "{routine}");
            }
            // Each flag also has a hidden length.
            assert!(routine.params().count() + 4 <= MAX_WORDS, "{routine}");
        }
    }

    #[test]
    fn only_what_a_call_reads_is_uploaded_and_only_what_it_returns_is_downloaded() {
        let call = |name| Call::plain(Routine::named(name).unwrap(), [2, 3, 5]);
        assert_eq!(call("dgemm").bytes_moved(), 8.0 * (10.0 + 15.0 + 6.0));
        assert_eq!(Call { beta: Call::ONE, ..call("dgemm") }.bytes_moved(), 8.0 * 37.0);
        assert_eq!(call("strsm").bytes_moved(), 4.0 * (2.0 + 6.0 + 6.0));
        assert_eq!(
            Call { jobs: [Job::None; 2], ..call("zgesdd") }.bytes_moved(),
            16.0 * 6.0 + 16.0
        );
    }
}
