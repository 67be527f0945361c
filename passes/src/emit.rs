//! Adding buffers and instructions to a program.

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
        }
    }

    pub(crate) fn buffer(&mut self, ty: &TensorType, layout: &Layout, source: Option<Source>) -> usize {
        let (owner, cold) = (self.buffers.len(), source.as_ref().is_some_and(Source::lasts));
        self.buffers.push(Buffer { ty: ty.clone(), layout: layout.clone(), offset: 0, source, owner, within: 0, cold });
        owner
    }

    /// A new buffer for the same elements as another, in this type.
    pub(crate) fn like(&mut self, other: usize, dtype: DType, source: Option<Source>) -> usize {
        let Buffer { ty, layout, .. } = &self.buffers[other];
        self.buffer(&ty.with_dtype(dtype), &layout.clone(), source)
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

    /// Takes out the instructions so far, as belonging to this part of the step.
    pub(crate) fn take(&mut self, part: Part) -> Vec<Instruction> {
        self.instructions.drain(..).map(|instruction| Instruction { part, ..instruction }).collect()
    }
}
