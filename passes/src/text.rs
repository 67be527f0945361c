//! A program as text: a line for each instruction, after a line for each buffer that no instruction writes.

use std::collections::BTreeMap;
use std::fmt;

use crate::{Action, Instruction, Part, Program, Source, When};

impl Program {
    fn declared(&self, index: usize) -> String {
        let buffer = &self.buffers[index];
        format!("b{index}: {} {}", buffer.ty, buffer.layout.text(&buffer.ty, &self.mesh))
    }

    fn origin(&self, index: usize) -> Option<String> {
        let buffer = &self.buffers[index];
        Some(match &buffer.source {
            Some(Source::Input(name)) => format!("input {name}"),
            Some(Source::Parameter(name)) => format!("parameter {name}"),
            Some(Source::Master(name)) => format!("master {name}"),
            Some(Source::State) => "state".to_owned(),
            Some(Source::Moment) => "moment".to_owned(),
            Some(Source::Gradient) => "gradient".to_owned(),
            None if buffer.owner != index => format!("view b{}", buffer.owner),
            None => return None,
        })
    }

    /// In a pipeline, a heading for the first instruction of each section.
    fn headings(&self) -> BTreeMap<usize, String> {
        let mut headings = BTreeMap::new();
        let Some(stages) = &self.stages else { return headings };
        for (stage, code) in stages.stages.iter().enumerate() {
            let of_chunks = stages.chunks_of(stage).flat_map(|(number, chunk)| {
                [
                    ("forward", &chunk.forward),
                    ("backward", &chunk.backward),
                    ("weights' gradients", &chunk.weight_gradients),
                ]
                .map(|(name, section)| (format!("chunk {number}, {name}"), section))
            });
            for (name, section) in of_chunks.chain([("update".to_owned(), &code.update)]) {
                if !section.is_empty() {
                    headings.insert(section.start, format!("stage {stage}, {name}"));
                }
            }
        }
        headings
    }

    fn verb(&self, action: &Action) -> String {
        match action {
            Action::Compute(op) => op.to_string(),
            Action::Convert { step, .. } => {
                let axes: Vec<String> = step.axes.iter().map(|&axis| self.mesh.name(axis)).collect();
                format!("{}[{}]", step.kind, axes.join(", "))
            }
            Action::AttendBlock { .. } => "attend_block".to_owned(),
            Action::Seed => "seed".to_owned(),
            Action::Backward { op, wanted, .. } => format!("{op}_backward{wanted:?}"),
            Action::Sum => "sum".to_owned(),
            Action::Accumulate { .. } => "accumulate".to_owned(),
            Action::Square { .. } => "square".to_owned(),
            Action::Update { optimizer, .. } => optimizer.to_string(),
            Action::Wait => "wait".to_owned(),
            Action::Send(channel) => format!("send[to stage {}]", channel.to),
            Action::Receive(channel) => format!("receive[from stage {}]", channel.from),
            Action::SumOverStages(stages) => format!("all-reduce[stages {stages:?}]"),
        }
    }
}

impl fmt::Display for Program {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut known = vec![false; self.buffers.len()];
        let mut declare = |f: &mut fmt::Formatter<'_>, index: usize, written: bool| -> Result<String, fmt::Error> {
            // A source may be read only through a view of it.
            for own in [self.buffers[index].owner, index] {
                if !std::mem::replace(&mut known[own], true) {
                    match self.origin(own) {
                        None if written && own == index => return Ok(self.declared(own)),
                        origin => writeln!(f, "{} = {}", self.declared(own), origin.as_deref().unwrap_or("staging"))?,
                    }
                }
            }
            Ok(format!("b{index}"))
        };
        let headings = self.headings();
        for (index, instruction @ Instruction { action, inputs, outputs, part, .. }) in
            self.instructions.iter().enumerate()
        {
            if let Some(heading) = headings.get(&index) {
                writeln!(f, "# {heading}")?;
            }
            for buffer in instruction.touches().filter(|buffer| !outputs.contains(buffer)) {
                declare(f, buffer, false)?;
            }
            let written = outputs.iter().map(|&output| declare(f, output, true)).collect::<Result<Vec<_>, _>>()?;
            let reads: String = inputs.iter().map(|input| format!(" b{input}")).collect();
            let notes = [
                (*part != Part::Forward).then(|| part.to_string()),
                instruction.background.then(|| "in the background".to_owned()),
                (instruction.when != When::Always && *part != Part::Update).then(|| "once a step".to_owned()),
            ];
            let notes: Vec<String> = notes.into_iter().flatten().collect();
            let (equals, hash) =
                (if written.is_empty() { "" } else { " = " }, if notes.is_empty() { "" } else { "  # " });
            writeln!(f, "{}{equals}{}{reads}{hash}{}", written.join(", "), self.verb(action), notes.join(", "))?;
        }
        for (name, buffer) in &self.outputs {
            let buffer = declare(f, *buffer, false)?;
            writeln!(f, "output {name} = {buffer}")?;
        }
        Ok(())
    }
}
