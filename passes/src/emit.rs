//! Adding buffers and instructions to a program.

use std::ops::Range;

use shardwright_comm::Hop;
use shardwright_ir::{DType, Layout, Mesh, Op, Step, TensorType, ValueId};

use crate::{Action, Buffer, Instruction, Memory, Part, Program, Source, When};

impl Program {
    pub(crate) fn empty(mesh: &Mesh, for_cpu: bool) -> Self {
        let (sizes, buffers, instructions, inputs, outputs, step) = Default::default();
        Self {
            mesh: mesh.clone(),
            sizes,
            buffers,
            instructions,
            inputs,
            outputs,
            memory: Memory::default(),
            for_cpu,
            step,
            stages: None,
        }
    }

    pub(crate) fn buffer(&mut self, ty: &TensorType, layout: &Layout, source: Option<Source>) -> usize {
        let (owner, cold) = (self.buffers.len(), source.as_ref().is_some_and(Source::lasts));
        self.buffers.push(Buffer {
            ty: ty.clone(),
            layout: layout.clone(),
            offset: 0,
            source,
            owner,
            within: 0,
            cold,
            shift: None,
        });
        owner
    }

    /// A new buffer for the same elements as another, in this type.
    pub(crate) fn like(&mut self, other: usize, dtype: DType, source: Option<Source>) -> usize {
        let Buffer { ty, layout, shift, .. } = self.buffers[other].clone();
        let buffer = self.buffer(&ty.with_dtype(dtype), &layout, source);
        self.buffers[buffer].shift = shift;
        buffer
    }

    /// The bytes of another buffer, seen anew.
    pub(crate) fn view(&mut self, of: usize, ty: &TensorType, layout: &Layout) -> usize {
        let Buffer { owner, within, cold, .. } = self.buffers[of];
        self.buffers.push(Buffer {
            ty: ty.clone(),
            layout: layout.clone(),
            offset: 0,
            source: None,
            owner,
            within,
            cold,
            shift: None,
        });
        self.buffers.len() - 1
    }

    pub(crate) fn push(&mut self, value: ValueId, action: Action, inputs: &[usize], outputs: &[usize]) {
        self.instructions.push(Instruction {
            value,
            action,
            inputs: inputs.into(),
            outputs: outputs.into(),
            part: Part::Forward,
            when: When::Always,
            background: false,
        });
    }

    /// Adds an instruction with one output, and returns that.
    pub(crate) fn emit(&mut self, value: ValueId, action: Action, inputs: &[usize], output: usize) -> usize {
        self.push(value, action, inputs, &[output]);
        output
    }

    /// Takes a buffer through some steps, and returns the last buffer. That is `target`, if there is one and any step.
    pub(crate) fn convert(
        &mut self,
        value: ValueId,
        mut buffer: usize,
        steps: &[Step],
        target: Option<usize>,
    ) -> usize {
        for (index, step) in steps.iter().enumerate() {
            let Buffer { ty, layout: from, cold, .. } = self.buffers[buffer].clone();
            let hop = Hop::new(&ty, &from, step);
            let pack = hop.packs().then(|| self.buffer(&ty, &from, None));
            let unpack = hop.unpacks().then(|| self.buffer(&ty, &step.to, None));
            let output =
                target.filter(|_| index + 1 == steps.len()).unwrap_or_else(|| self.buffer(&ty, &step.to, None));
            self.buffers[output].cold = cold;
            buffer = self.emit(value, Action::Convert { step: step.clone(), pack, unpack }, &[buffer], output);
        }
        buffer
    }

    pub(crate) fn cast(&mut self, value: ValueId, input: usize, dtype: DType) -> usize {
        let output = self.like(input, dtype, None);
        self.emit(value, Action::Compute(Op::Cast(dtype)), &[input], output)
    }

    /// Waits for some background instructions, if there are any.
    pub(crate) fn wait(&mut self, issued: Range<usize>) {
        let issued = &self.instructions[issued];
        let Some(&Instruction { value, part, when, .. }) = issued.first() else { return };
        let when = if issued.iter().all(|one| one.when == when) { when } else { When::Always };
        let mut buffers: Vec<usize> = issued.iter().flat_map(Instruction::touches).collect();
        buffers.sort_unstable();
        buffers.dedup();
        self.push(value, Action::Wait, &buffers, &[]);
        self.instructions.last_mut().into_iter().for_each(|wait| (wait.part, wait.when) = (part, when));
    }

    /// A CPU's backward kernels take 16-bit tensors through a copy in f32.
    pub(crate) fn widened(&mut self, value: ValueId, buffer: usize) -> usize {
        let narrow = matches!(self.buffers[buffer].ty.dtype(), DType::Bf16 | DType::F16);
        if self.for_cpu && narrow { self.cast(value, buffer, DType::F32) } else { buffer }
    }

    /// A buffer in this type, which is the same one if it has that already.
    pub(crate) fn in_dtype(&mut self, value: ValueId, buffer: usize, dtype: DType) -> usize {
        if self.buffers[buffer].ty.dtype() == dtype { buffer } else { self.cast(value, buffer, dtype) }
    }

    /// Takes out the instructions so far, as belonging to this part of the step.
    pub(crate) fn take(&mut self, part: Part) -> Vec<Instruction> {
        self.instructions.drain(..).map(|instruction| Instruction { part, ..instruction }).collect()
    }
}
