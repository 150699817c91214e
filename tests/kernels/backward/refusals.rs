//! What a backward pass refuses, and the scratch that it asks for.

use custom_sdpa::{
    Attention, Context, CpuOptions, DType, Device, Dropout, Gradients, Operand, Precision, Status,
    Tensor, TensorMut, Workspace,
};

const SHAPE: [usize; 4] = [1, 1, 2, 32];
static FLOATS: [f32; 64] = [0.5; 64];

fn floats(shape: &[usize]) -> Tensor<'static> {
    Tensor::new(&FLOATS, shape).unwrap()
}

/// Spoils a valid call, to which it may give one more output.
type Change = for<'a> fn(&mut Attention<'a>, &mut Gradients<'a>, &'a mut [f32]);

fn expect_refusal(status: Status, words: &str, change: Change) {
    let (mut out, mut lse, mut written) = ([0.5f32; 64], [0.0f32; 2], [[7.0f32; 64]; 4]);
    let [grad_q, grad_k, grad_v, spare] = &mut written;
    let [out, grad_q, grad_k, grad_v] =
        [&mut out, grad_q, grad_k, grad_v].map(|data| TensorMut::new(data, &SHAPE).unwrap());
    let input = floats(&SHAPE);
    let mut call = Attention::new(input, input, input, out);
    call.lse = Some(TensorMut::new(&mut lse, &SHAPE[..3]).unwrap());
    let mut gradients = Gradients::new(input, grad_q, grad_k, grad_v);
    change(&mut call, &mut gradients, spare);
    let mut context = Context::cpu(CpuOptions::default()).unwrap();
    let error = context.attention_backward(&call, &gradients).unwrap_err();
    assert!(error.status() == status && error.message().contains(words), "{error}, not {words}");
    assert_eq!(written, [[7.0; 64]; 4], "written before: {error}");
}

/// Other memory's address, as an output.
fn aliasing<'a>(data: *const std::ffi::c_void) -> TensorMut<'a> {
    // SAFETY: the call is refused, so nothing is written.
    unsafe {
        TensorMut::from_raw(data.cast_mut(), DType::F32, Device::Host, &SHAPE, &[0, 0, 32, 1])
    }
    .unwrap()
}

#[test]
fn what_has_no_gradient_is_refused_by_name() {
    let refuses = |words, change| expect_refusal(Status::Unsupported, words, change);
    refuses("page_table", |call, _, _| call.page_table = Tensor::new(&[0], &[1, 1]).ok());
    refuses("precision Int8", |call, _, _| call.precision = Precision::Int8);
    refuses("an 8-bit k or v", |call, _, _| {
        call.v = Operand::quantized(Tensor::new(&[0i8; 64], &SHAPE).unwrap(), floats(&[1]));
    });
    refuses("a block format", |call, _, _| {
        static BLOCKS: [u16; 34] = [0; 34];
        let bytes = bytemuck::cast_slice(&BLOCKS);
        call.k = Tensor::blocks(bytes, DType::Q8_0, &[1, 1, 2, 34]).unwrap().into();
    });
}

#[test]
fn a_wrong_call_writes_nothing() {
    let refuses = |words, change| expect_refusal(Status::InvalidArgument, words, change);
    refuses("lse is null", |call, _, _| call.lse = None);
    refuses("grad_out has shape", |_, given, _| given.grad_out = floats(&[1, 1, 1, 32]));
    refuses("grad_lse has shape", |_, given, _| given.grad_lse = Some(floats(&[2])));
    refuses("grad_out has dtype", |_, given, _| {
        given.grad_out = Tensor::new(&[0i8; 64], &SHAPE).unwrap();
    });
    refuses("grad_v has a last dimension", |_, given, spare| {
        given.grad_v = TensorMut::strided(spare, &SHAPE, &[0, 0, 1, 2]).unwrap();
    });
    refuses("grad_sinks is given", |_, given, spare| {
        given.grad_sinks = TensorMut::new(spare, &[1]).ok();
    });
    refuses("grad_attn_mask is given", |call, given, spare| {
        call.attn_mask = Tensor::new(&[true; 2], &[2]).ok();
        given.grad_attn_mask = TensorMut::new(spare, &[2]).ok();
    });
    refuses("grad_attn_mask has shape", |call, given, spare| {
        call.attn_mask = Some(floats(&[2]));
        given.grad_attn_mask = TensorMut::new(spare, &[2, 2]).ok();
    });
    refuses("grad_k overlaps grad_q", |_, given, _| given.grad_k = aliasing(given.grad_q.as_ptr()));
    refuses("overlaps out", |call, given, _| given.grad_q = aliasing(call.out.as_ptr()));
    refuses("overlaps k", |call, given, spare| {
        given.grad_q = aliasing(spare.as_ptr().cast());
        call.k = Tensor::new(spare, &SHAPE).unwrap().into();
    });
    refuses("workspace has 256 bytes", |call, _, spare| {
        call.workspace = Some(Workspace::new(bytemuck::cast_slice_mut(spare)));
    });
    const DROPOUT: Dropout = Dropout { p: 1.5, seed: 0, offset: 0 };
    refuses("dropout_p is 1.5", |call, _, _| call.dropout = Some(DROPOUT));
    refuses("dropout_p is NaN", |call, _, _| {
        call.dropout = Some(Dropout { p: f64::NAN, ..DROPOUT })
    });
}

#[test]
fn scratch_grows_linearly() {
    let mut context = Context::cpu(CpuOptions::default().threads(4)).unwrap();
    let mut bytes = |tokens: usize| {
        let (shape, inputs) = ([1, 1, tokens, 8], vec![0.0f32; tokens * 8]);
        let mut outputs = [(); 5].map(|()| inputs.clone());
        let [lse, outputs @ ..] = &mut outputs;
        let [out, grad_q, grad_k, grad_v] =
            outputs.each_mut().map(|data| TensorMut::new(data, &shape).unwrap());
        let input = Tensor::new(&inputs, &shape).unwrap();
        let call = Attention::new(input, input, input, out)
            .lse(TensorMut::new(lse, &shape[..3]).unwrap())
            .key_scores(Tensor::new(&inputs, &shape[..3]).unwrap())
            .keep(100);
        context
            .backward_workspace_size(&call, &Gradients::new(input, grad_q, grad_k, grad_v))
            .unwrap()
    };
    let [short, long, longer] = [2048, 20_480, 204_800].map(&mut bytes);
    assert!(short < long && longer - long <= 11 * (long - short), "{short}, {long}, {longer}");
}
