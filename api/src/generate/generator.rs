//! A loaded language model, stepped by token ids.

use shardwright_exec::{Likeliest, Session};
use shardwright_ir::{DType, Tensor, Weights};
use shardwright_passes::Program;
use shardwright_planner::{self as planner, GenerationSizes};

use crate::job::start;
use crate::{Error, Planned};

/// A planned language model with its ranks running: one prefill, and then a decode step at a time.
///
/// It can be used for any number of prompts in turn. A decode step allocates nothing.
#[derive(Debug)]
pub struct Generator {
    session: Session,
    workload: GenerationSizes,
    /// The tokens so far of each sequence in use.
    lengths: Vec<usize>,
    /// A decode step's `input_ids`, `positions` and `last`.
    step: [Tensor; 3],
    logits: Vec<f32>,
}

impl Generator {
    /// Starts the ranks of a plan that [`plan`](crate::plan) made, with [`Model::checkpoint`](crate::Model::checkpoint)
    /// or other weights.
    pub fn new(planned: &Planned, weights: &dyn Weights) -> Result<Self, Error> {
        Self::running(&planned.0, planned.program(), weights)
    }

    pub(crate) fn running(planned: &planner::Planned, program: &Program, weights: &dyn Weights) -> Result<Self, Error> {
        let not_generating = || Error::bad("the plan is not for a language model");
        if !planned.task.workload.generates_or_trains() {
            return Err(not_generating());
        }
        // A session refuses a plan that trains, and says what runs one.
        let session = start(program, weights)?;
        let workload = planned.task.workload.generation().ok_or_else(not_generating)?;
        let column = Tensor::zeros(DType::I32, &[workload.batch, 1])?;
        let step = [column.clone(), column, Tensor::zeros(DType::I32, &[workload.batch])?];
        Ok(Self { session, workload, lengths: Vec::new(), step, logits: Vec::new() })
    }

    /// Starts anew from these prompts, which may differ in length, and returns the logits that follow each, row by row.
    pub fn prefill(&mut self, prompts: &[Vec<u32>]) -> Result<&[f32], Error> {
        let GenerationSizes { batch, seq, .. } = self.workload;
        if !(1..=batch).contains(&prompts.len()) {
            let cause = format!("there are {} prompts, and the plan takes 1 to {batch}", prompts.len());
            return Err(Error::bad(cause).help("plan with a larger --batch"));
        }
        if let Some(prompt) = prompts.iter().find(|prompt| !(1..=seq).contains(&prompt.len())) {
            let cause = format!("a prompt has {} tokens, and the plan takes 1 to {seq}", prompt.len());
            return Err(Error::bad(cause).help("change the prompt, or plan with a larger --seq"));
        }
        // Shorter prompts are padded at the end. Decoding overwrites the padding's cache before anything attends to it.
        let tokens = prompts.iter().map(Vec::len).max().unwrap_or(1);
        let (mut ids, mut last) = (vec![0; batch * tokens], vec![0; batch]);
        for ((prompt, ids), last) in prompts.iter().zip(ids.chunks_mut(tokens)).zip(&mut last) {
            ids.iter_mut().zip(prompt).for_each(|(id, &token)| *id = index(token as usize));
            *last = index(prompt.len() - 1);
        }
        let positions: Vec<i32> = (0..batch * tokens).map(|at| index(at % tokens)).collect();
        let [ids, positions] = [ids, positions].map(|elements| Tensor::from_i32(&[batch, tokens], &elements));
        self.lengths.clear();
        run(&mut self.session, &[ids?, positions?, Tensor::from_i32(&[batch], &last)?], &mut self.logits)?;
        self.lengths.extend(prompts.iter().map(Vec::len));
        Ok(self.rows())
    }

    /// Appends one token to each sequence, and returns the logits that follow, row by row.
    pub fn decode(&mut self, tokens: &[u32]) -> Result<&[f32], Error> {
        self.set_step(tokens)?;
        run(&mut self.session, &self.step, &mut self.logits)?;
        self.lengths.iter_mut().for_each(|length| *length += 1);
        Ok(self.rows())
    }

    /// The same, but it returns only the likeliest token after each, and so moves no logits.
    #[doc(hidden)]
    pub fn decode_greedily(&mut self, tokens: &[u32]) -> Result<Vec<Likeliest>, Error> {
        self.set_step(tokens)?;
        let mut found = self.session.run_greedily(&named(&self.step))?;
        self.lengths.iter_mut().for_each(|length| *length += 1);
        found.truncate(tokens.len());
        Ok(found)
    }

    fn set_step(&mut self, tokens: &[u32]) -> Result<(), Error> {
        if tokens.is_empty() || tokens.len() != self.lengths.len() {
            let cause = format!("there are {} tokens for {} sequences", tokens.len(), self.lengths.len());
            return Err(Error::bad(cause).help("prefill first, then give one token for each prompt"));
        }
        let context = self.workload.context();
        if self.lengths.contains(&context) {
            let cause = format!("the KV cache is full at {context} tokens");
            return Err(Error::bad(cause).help("plan with a larger --max-new-tokens"));
        }
        let [ids, positions, _] = &mut self.step;
        let rows = ids.bytes_mut().chunks_mut(4).zip(positions.bytes_mut().chunks_mut(4));
        for ((id, position), (&token, &length)) in rows.zip(tokens.iter().zip(&self.lengths)) {
            id.copy_from_slice(&index(token as usize).to_ne_bytes());
            position.copy_from_slice(&index(length).to_ne_bytes());
        }
        Ok(())
    }

    fn rows(&self) -> &[f32] {
        &self.logits[..self.logits.len() / self.workload.batch * self.lengths.len()]
    }
}

/// An index too large for the graph stays too large, and is refused there.
fn index(index: usize) -> i32 {
    i32::try_from(index).unwrap_or(i32::MAX)
}

fn named([ids, positions, last]: &[Tensor; 3]) -> [(&str, &Tensor); 3] {
    [("input_ids", ids), ("positions", positions), ("last", last)]
}

fn run(session: &mut Session, inputs: &[Tensor; 3], logits: &mut Vec<f32>) -> Result<(), Error> {
    let output = &session.run(&named(inputs))?[0];
    logits.resize(output.shape().iter().product(), 0.0);
    output.dtype().widen(output.bytes(), logits);
    Ok(())
}
