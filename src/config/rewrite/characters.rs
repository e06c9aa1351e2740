//! Sets of the characters that a repository name can have.

use std::fmt;

const ALPHABET: &[u8] = b"-./0123456789_abcdefghijklmnopqrstuvwxyz";

/// Unicode's general categories and scripts that have no character of a name.
const OTHER_UNICODE_CLASSES: &str = "\
    c cc cf cn co cs lm lo lt m mc me mn nl no pe pf pi ps s sc sk sm so z zl zp zs closepunctuation \
    combiningmark control currencysymbol enclosingmark finalpunctuation format initialpunctuation \
    letternumber lineseparator mark mathsymbol modifierletter modifiersymbol nonspacingmark \
    openpunctuation other otherletter othernumber othersymbol paragraphseparator privateuse separator \
    spaceseparator spacingmark surrogate symbol titlecaseletter unassigned cntrl adlam ahom \
    anatolianhieroglyphs arabic armenian avestan balinese bamum bassavah batak bengali bhaiksuki bopomofo \
    brahmi braille buginese buhid canadianaboriginal carian caucasianalbanian chakma cham cherokee \
    chorasmian coptic cuneiform cypriot cyprominoan cyrillic deseret devanagari divesakuru dogra duployan \
    egyptianhieroglyphs elbasan elymaic ethiopic georgian glagolitic gothic grantha greek gujarati \
    gunjalagondi gurmukhi han hangul hanifirohingya hanunoo hatran hebrew hiragana imperialaramaic \
    inherited inscriptionalpahlavi inscriptionalparthian javanese kaithi kannada katakana kawi kayahli \
    kharoshthi khitansmallscript khmer khojki khudawadi lao lepcha limbu lineara linearb lisu lycian \
    lydian mahajani makasar malayalam mandaic manichaean marchen masaramgondi medefaidrin meeteimayek \
    mendekikakui meroiticcursive meroitichieroglyphs miao modi mongolian mro multani myanmar nabataean \
    nagmundari nandinagari newtailue newa nko nushu nyiakengpuachuehmong ogham olchiki oldhungarian \
    olditalic oldnortharabian oldpermic oldpersian oldsogdian oldsoutharabian oldturkic olduyghur oriya \
    osage osmanya pahawhhmong palmyrene paucinhau phagspa phoenician psalterpahlavi rejang runic samaritan \
    saurashtra sharada shavian siddham signwriting sinhala sogdian sorasompeng soyombo sundanese \
    sylotinagri syriac tagalog tagbanwa taile taitham taiviet takri tamil tangsa tangut telugu thaana thai \
    tibetan tifinagh tirhuta toto ugaritic vai vithkuqi wancho warangciti yezidi yi zanabazarsquare";

/// One bit for each character of the alphabet. Displayed as a pattern.
#[derive(Clone, Copy)]
pub struct Characters(u64);

impl Characters {
    pub const ALL: Self = Self((1 << ALPHABET.len()) - 1);

    fn matching(ignore_case: bool, is_member: impl Fn(char) -> bool) -> Self {
        let accepts = |c: char| {
            let third_case = match c {
                'k' => '\u{212a}',
                's' => '\u{17f}',
                _ => c,
            };
            is_member(c) || (ignore_case && (is_member(c.to_ascii_uppercase()) || is_member(third_case)))
        };
        Self(ALPHABET.iter().rev().fold(0, |bits, &b| bits << 1 | u64::from(accepts(b.into()))))
    }

    pub fn range(low: u32, high: u32, ignore_case: bool) -> Self {
        Self::matching(ignore_case, |c| (low..=high).contains(&c.into()))
    }

    /// By the name between `[:` and `:]`.
    pub fn posix(name: &str, ignore_case: bool) -> Option<Self> {
        let is_member: fn(char) -> bool = match name.strip_prefix('^').unwrap_or(name) {
            "alnum" => |c| c.is_ascii_alphanumeric(),
            "alpha" => |c| c.is_ascii_alphabetic(),
            "ascii" | "graph" | "print" => |_| true,
            "blank" | "cntrl" | "space" => |_| false,
            "digit" => |c| c.is_ascii_digit(),
            "lower" => |c| c.is_ascii_lowercase(),
            "punct" => |c| c.is_ascii_punctuation(),
            "upper" => |c| c.is_ascii_uppercase(),
            "word" => |c| c.is_ascii_alphanumeric() || c == '_',
            "xdigit" => |c| c.is_ascii_hexdigit(),
            _ => return None,
        };
        Some(Self::matching(ignore_case, is_member).negated_if(name.starts_with('^')))
    }

    /// By the name after `\p`.
    pub fn unicode(name: &str, ignore_case: bool) -> Option<Self> {
        let plain = name.strip_prefix('^').unwrap_or(name).replace(['_', '-', ' '], "").to_ascii_lowercase();
        let is_member: fn(char) -> bool = match &*plain {
            "any" | "ascii" | "assigned" => |_| true,
            "l" | "letter" | "lc" | "casedletter" | "latin" => |c| c.is_ascii_alphabetic(),
            "ll" | "lowercaseletter" => |c| c.is_ascii_lowercase(),
            "lu" | "uppercaseletter" => |c| c.is_ascii_uppercase(),
            "n" | "number" | "nd" | "decimalnumber" | "digit" => |c| c.is_ascii_digit(),
            "p" | "punctuation" | "punct" => |c| c.is_ascii_punctuation(),
            "pc" | "connectorpunctuation" => |c| c == '_',
            "pd" | "dashpunctuation" => |c| c == '-',
            "po" | "otherpunctuation" => |c| c == '.' || c == '/',
            "common" => |c| c.is_ascii_digit() || c.is_ascii_punctuation(),
            other if OTHER_UNICODE_CLASSES.split(' ').any(|known| known == other) => |_| false,
            _ => return None,
        };
        Some(Self::matching(ignore_case, is_member).negated_if(name.starts_with('^')))
    }

    pub fn with(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }

    pub fn negated_if(self, is_negated: bool) -> Self {
        if is_negated { Self(self.0 ^ Self::ALL.0) } else { self }
    }
}

impl fmt::Display for Characters {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.0 == 0 {
            // A class cannot be empty, and no name has this.
            return f.write_str("#");
        }
        f.write_str("[")?;
        for (_, &b) in ALPHABET.iter().enumerate().filter(|(index, _)| self.0 >> index & 1 == 1) {
            write!(f, "{}{}", if b == b'-' { r"\" } else { "" }, char::from(b))?;
        }
        f.write_str("]")
    }
}
