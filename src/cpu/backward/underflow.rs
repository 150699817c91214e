//! Finds the heads whose products would lose digits on AMX, which flushes planes below 1e-38.

use crate::cpu::sequence::Sequence;
use crate::problem::BackwardProblem;
use crate::view::View;

/// dQ and dK are products of dO, two of the inputs and a weight. Operands of these sizes leave the
/// last planes a factor of 1e9 for that weight.
const LEAST_INPUT: f32 = 1e-6;
const LEAST_GRADIENT: f32 = 1e-12;
/// A channel of Q or K below this matters only where the other's is huge, and brings it to size.
const LEAST_CHANNEL: f32 = 1e-28;

/// Whether all of one of a KV head's operands is tiny, or all of a channel of its Q or K. Usual
/// data answers at its first row.
#[inline(never)]
pub fn has_tiny_operand(problem: &BackwardProblem, sequence: &Sequence, head: usize) -> bool {
    let forward = &*problem.forward;
    let rows = || sequence.rows_at(head, 0..sequence.rows()).map(|(_, at)| at);
    let keys = || {
        let places = sequence.keys().map(|key| forward.batch.locate(sequence.index, key));
        places.map(|(batch, slot)| [batch, head, slot])
    };
    is_below(&forward.q.values, &mut rows(), LEAST_INPUT / forward.scale.abs())
        || is_below(&problem.grad_out, &mut rows(), LEAST_GRADIENT)
        || is_below(&forward.k.values, &mut keys(), LEAST_INPUT)
        || is_below(&forward.v.values, &mut keys(), LEAST_INPUT)
        || (0..forward.head_size).any(|channel| {
            is_tiny_channel(&forward.q.values, &mut rows(), channel, forward.scale)
                || is_tiny_channel(&forward.k.values, &mut keys(), channel, 1.0)
        })
}

/// A channel of zeros, as padding is, has no digits to lose.
#[inline(never)]
fn is_tiny_channel(
    view: &View,
    rows: &mut dyn Iterator<Item = [usize; 3]>,
    channel: usize,
    factor: f32,
) -> bool {
    let mut any_tiny = false;
    for [b, h, s] in rows {
        let size = (view.float([b, h, s, channel]) * factor).abs();
        if size >= LEAST_CHANNEL {
            return false;
        }
        any_tiny |= size > 0.0;
    }
    any_tiny
}

#[inline(never)]
fn is_below(view: &View, rows: &mut dyn Iterator<Item = [usize; 3]>, limit: f32) -> bool {
    let mut elements = rows.flat_map(|[b, h, s]| (0..view.shape[3]).map(move |d| [b, h, s, d]));
    !elements.any(|at| view.float(at).abs() >= limit)
}
