//! The fenced blocks of a Markdown page, and the commands in them.

pub struct Block {
    pub language: String,
    pub text: String,
}

pub struct Step {
    pub command: String,
    /// What the page shows as the output. `...` stands for any text.
    pub output: Option<String>,
}

pub fn blocks(page: &str) -> Vec<Block> {
    let block = |fenced: &str| {
        let (language, text) = fenced.split_once('\n').unwrap();
        // A block in a list is indented as far as its closing fence.
        let indent = text.rsplit('\n').next().unwrap();
        let lines = text.lines().map(|line| line.strip_prefix(indent).unwrap_or(line));
        Block { language: language.into(), text: Vec::from_iter(lines).join("\n") }
    };
    page.split("```").skip(1).step_by(2).map(block).collect()
}

impl Block {
    pub fn steps(&self) -> Vec<Step> {
        let mut steps = Vec::<Step>::new();
        for line in self.text.lines() {
            let output = (self.language == "console").then(String::new);
            let typed = if output.is_some() { line.strip_prefix("$ ") } else { Some(line) };
            match (typed, steps.last_mut()) {
                (Some(line), Some(last)) if line.starts_with(' ') => {
                    last.command += &format!("\n{line}")
                }
                (Some(line), _) => steps.push(Step { command: line.into(), output }),
                (None, last) => *last.unwrap().output.as_mut().unwrap() += &format!("{line}\n"),
            }
        }
        steps
    }
}

impl Step {
    pub fn is_met_by(&self, outcome: &lab::Output) -> bool {
        let Some(shown) = &self.output else {
            return outcome.code == Some(0);
        };
        let all = format!("{}{}", outcome.stdout, outcome.stderr);
        let mut rest = all.trim();
        for (index, part) in shown.split("...").map(str::trim).enumerate() {
            match rest.split_once(part) {
                Some((before, after)) if index > 0 || before.is_empty() => rest = after,
                _ => return false,
            }
        }
        rest.is_empty() || shown.trim().ends_with("...")
    }
}
