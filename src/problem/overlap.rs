//! The checks that a call's writes meet neither each other nor its reads.

use std::cmp::Reverse;
use std::ops::Range;

use crate::error::{Result, require};
use crate::view::{Layout, View};

/// A tensor of a call, if it was given.
pub type Named<'a> = (&'static str, Option<&'a View<'a>>);

/// Refuses an output that overlaps itself or another output, or whose byte range meets an input's.
pub fn require_apart(outputs: &[Named], inputs: &[Named]) -> Result<()> {
    for (i, (name, output)) in given(outputs).enumerate() {
        require!(
            is_nested(output) || !collides(output, 0, false),
            "{name} overlaps itself: shape {:?} with strides {:?}; expected each element at its own address",
            output.shape,
            output.strides
        );
        for (other_name, other) in given(outputs).take(i) {
            require!(
                !ranges_meet(&output.bytes(), &other.bytes())
                    || interleaved(output, other)
                    || side_by_side(output, other),
                "{name} overlaps {other_name}; expected the outputs in separate memory"
            );
        }
        let written = output.bytes();
        for (input_name, input) in given(inputs) {
            require!(
                !ranges_meet(&written, &input.bytes()),
                "{name} (bytes {:#x?}) overlaps {input_name} (bytes {:#x?}); expected an output apart from every input",
                output.bytes(),
                input.bytes()
            );
        }
    }
    Ok(())
}

fn given<'a>(tensors: &[Named<'a>]) -> impl Iterator<Item = (&'static str, &'a View<'a>)> {
    tensors.iter().filter_map(|&(name, view)| Some((name, view.filter(|view| !view.is_empty())?)))
}

fn ranges_meet(a: &Range<usize>, b: &Range<usize>) -> bool {
    a.start < b.end && b.start < a.end
}

/// Two tensors of one layout that share no element, as K and V do in a `[pages,2,…]` pool.
fn interleaved(a: &Layout, b: &Layout) -> bool {
    let distance = a.data.addr().abs_diff(b.data.addr()) / a.dtype.size();
    (a.dtype, a.shape, a.strides) == (b.dtype, b.shape, b.strides) && !collides(a, distance, true)
}

/// Two separate runs of the columns of one tensor, as the two parts of a latent cache are.
fn side_by_side(a: &Layout, b: &Layout) -> bool {
    let (left, right) = if a.data < b.data { (a, b) } else { (b, a) };
    let distance = (right.data.addr() - left.data.addr()) / a.dtype.size();
    let mut both = *left;
    (both.shape[3], both.strides[3]) = (distance + right.shape[3], 1);
    a.has_rows_like(b)
        && (a.strides[3] | b.strides[3]) <= 1
        && distance >= left.shape[3]
        && !collides(&both, 0, false)
}

/// A quick proof that no two elements collide, for [B,H,S,D] and [B,S,H,D].
fn is_nested(view: &Layout) -> bool {
    [[3, 2, 1, 0], [3, 1, 2, 0]].iter().any(|order| {
        let mut reach = 0;
        order.iter().all(|&dim| {
            let (steps, stride) = (view.shape[dim] - 1, view.strides[dim]);
            let clear = steps == 0 || stride > reach;
            reach += steps * stride;
            clear
        })
    })
}

/// Whether two elements of the view lie `distance` apart. `same_counts`: they may be one element.
fn collides(view: &Layout, distance: usize, same_counts: bool) -> bool {
    let mut dims: [(i64, i64); 4] =
        std::array::from_fn(|dim| (view.shape[dim] as i64 - 1, view.strides[dim] as i64));
    dims.sort_unstable_by_key(|&(_, stride)| Reverse(stride));
    // Nested layouts take one step a dimension. One so tangled that it outlasts this is refused.
    let mut budget = 1 << 20;
    search(&dims, distance as i64, same_counts, &mut budget)
}

/// Looks for steps along each `(last index, stride)` that add up to `distance`.
fn search(dims: &[(i64, i64)], distance: i64, moved: bool, budget: &mut u32) -> bool {
    let Some((&(last, stride), rest)) = dims.split_first() else {
        return moved && distance == 0;
    };
    if stride == 0 {
        return search(rest, distance, moved || last > 0, budget);
    }
    let reach: i64 = rest.iter().map(|(last, stride)| last * stride).sum();
    let fewest = -(reach.saturating_sub(distance).div_euclid(stride));
    let most = reach.saturating_add(distance).div_euclid(stride);
    (fewest.max(-last)..=most.min(last)).any(|steps| {
        *budget = budget.saturating_sub(1);
        *budget == 0 || search(rest, distance - steps * stride, moved || steps != 0, budget)
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::dtype::DType;

    #[test]
    fn collisions_match_brute_force() {
        let shape = [2, 3, 2, 2];
        for code in 0..13 * 13 * 13 {
            let strides = [code % 13, code / 13 % 13, code / 169, 1];
            let view = Layout {
                data: std::ptr::null_mut(),
                dtype: DType::I8,
                device: crate::Device::Host,
                shape,
                strides,
            };
            let at: Vec<usize> =
                (0..24).map(|i| view.at([i / 12, i / 4 % 3, i / 2 % 2, i % 2]).addr()).collect();
            let repeats = (0..24).any(|i| at[..i].contains(&at[i]));
            assert_eq!(collides(&view, 0, false), repeats, "{strides:?}");
            assert!(!(repeats && is_nested(&view)), "{strides:?}");
            for distance in 0..8 {
                let shared = at.iter().any(|a| at.contains(&(a + distance)));
                assert_eq!(collides(&view, distance, true), shared, "{strides:?} {distance}");
            }
        }
    }
}
