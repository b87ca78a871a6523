//! Java's inline flags, as in `(?i)` and `(?i:…)`.

/// The flags that the translator applies itself, since the libraries give them another meaning.
#[derive(Clone, Copy, Default)]
pub struct JavaFlags {
    ignores_case: bool,
    has_unicode_case: bool,
    /// Whether white space and comments are skipped.
    pub has_comments: bool,
}

impl JavaFlags {
    /// Applies `letters`, such as `is-x`. Returns the flags that the libraries must be given in their place.
    pub fn apply(&mut self, letters: &str) -> Result<String, String> {
        let mut is_on = true;
        let mut passed_on = [String::new(), String::new()];
        for letter in letters.chars() {
            match letter {
                '-' => is_on = false,
                'i' => self.ignores_case = is_on,
                'u' => self.has_unicode_case = is_on,
                'x' => self.has_comments = is_on,
                'm' | 's' => passed_on[usize::from(is_on)].push(letter),
                other => return Err(format!("the flag {other} is not supported")),
            }
        }
        passed_on[usize::from(self.ignores_case && self.has_unicode_case)].push('i');
        let [off, on] = passed_on;
        Ok(if off.is_empty() { on } else { format!("{on}-{off}") })
    }

    /// Whether case is ignored for ASCII's letters alone, which is what `i` without `u` means.
    pub fn ignores_ascii_case(self) -> bool {
        self.ignores_case && !self.has_unicode_case
    }

    /// The letters that match as well as those from `first` to `last`.
    pub fn other_cases(self, first: char, last: char) -> impl Iterator<Item = char> {
        let letters = ('A'..='Z').chain('a'..='z').filter(move |_| self.ignores_ascii_case());
        let in_range = letters.filter(move |letter| (first..=last).contains(letter));
        in_range.flat_map(|letter| [letter.to_ascii_lowercase(), letter.to_ascii_uppercase()])
    }
}
