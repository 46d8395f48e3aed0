//! Dates and times.

use jiff::civil::{self, Date};
use jiff::tz::TimeZone;
use jiff::{SignedDuration, Timestamp};

use super::{Base, Result, Type, error};

pub const SECOND: i64 = 10_000_000;
pub const DAY: i64 = 86_400 * SECOND;
pub const TICKS_1900: i64 = 693_595 * DAY;
const ORIGIN: civil::DateTime = civil::date(1, 1, 1).at(0, 0, 0, 0);

/// A wall-clock time in units of 100 ns since the year 1. A bare time is on 1900-01-01.
#[derive(Clone, Copy, PartialEq, Debug, Hash)]
pub struct Moment {
    pub ticks: i64,
    pub offset_minutes: i16,
}

impl Moment {
    pub fn at(ticks: i64) -> Self {
        Moment { ticks, offset_minutes: 0 }
    }

    pub fn of(time: civil::DateTime) -> Self {
        Moment::at((time.duration_since(ORIGIN).as_nanos() / 100) as i64)
    }

    pub fn zoned(time: Timestamp, zone: &TimeZone) -> Self {
        let offset = zone.to_offset(time);
        Moment { offset_minutes: (offset.seconds() / 60) as i16, ..Moment::of(offset.to_datetime(time)) }
    }

    pub fn civil(self) -> civil::DateTime {
        ORIGIN.saturating_add(SignedDuration::new(self.ticks / SECOND, (self.ticks % SECOND * 100) as i32))
    }

    pub fn utc_ticks(self) -> i64 {
        self.ticks - i64::from(self.offset_minutes) * 60 * SECOND
    }

    /// In 300ths of a second, as `datetime` counts.
    pub fn thirds(self) -> i64 {
        (self.ticks % DAY * 3 + 50_000) / 100_000
    }

    pub fn fit(self, to: Type) -> Result<Self> {
        let round = |step: i64| (self.ticks + step / 2) / step * step;
        let step = 10i64.pow(7 - u32::from(to.scale));
        let (ticks, years) = match to.base {
            Base::Date => (self.ticks / DAY * DAY, 1..=9999),
            Base::Time => (TICKS_1900 + round(step).min((self.ticks / DAY + 1) * DAY - step) % DAY, 1..=9999),
            Base::SmallDateTime => (round(60 * SECOND), 1900..=2079),
            Base::DateTime => (self.ticks / DAY * DAY + (self.thirds() * 100_000 + 1) / 3, 1753..=9999),
            _ => (round(step), 1..=9999),
        };
        let fitted =
            Moment { ticks, offset_minutes: if to.base == Base::DateTimeOffset { self.offset_minutes } else { 0 } };
        let in_calendar = [ticks, fitted.utc_ticks()].iter().all(|ticks| (0..3_652_059 * DAY).contains(ticks));
        match in_calendar && (years.start() == &1 || years.contains(&fitted.civil().year())) {
            true => Ok(fitted),
            false => Err(error(242, format!("The conversion to {} resulted in an out-of-range value.", to.name()))),
        }
    }

    pub fn parse(text: &str, to: Type) -> Option<Self> {
        let text = text.trim();
        let (date, rest) = match text.find(':').map(|colon| text[..colon].rfind([' ', 'T'])) {
            None => (text, "0:0"),
            Some(None) => ("1900-01-01", text),
            Some(Some(gap)) => (text[..gap].trim(), &text[gap + 1..]),
        };
        let numbers = |text: &str| {
            text.split(['-', '/', ':']).map(|part| part.trim().parse::<i64>().ok()).collect::<Option<Vec<_>>>()
        };
        let (year, month, day) = parse_date(date)?;
        let (clock, offset) = rest.find(['+', '-', 'Z']).map_or((rest, ""), |at| rest.split_at(at));
        let (clock, fraction) = clock.trim().split_once('.').unwrap_or((clock, ""));
        if matches!(to.base, Base::DateTime | Base::SmallDateTime) && (fraction.len() > 3 || offset.len() > 1) {
            return None;
        }
        let seconds = match numbers(clock)?[..] {
            [hour @ 0..24, minute @ 0..60] => hour * 3600 + minute * 60,
            [hour @ 0..24, minute @ 0..60, second @ 0..60] => hour * 3600 + minute * 60 + second,
            _ => return None,
        };
        let offset_minutes = match offset.get(1..).filter(|digits| !digits.is_empty()).map(numbers) {
            None => 0,
            Some(parts) => parts
                .filter(|parts| parts.len() == 2)
                .map(|parts| (parts[0] * 60 + parts[1]) * if offset.starts_with('-') { -1 } else { 1 })?,
        };
        let midnight =
            Moment::of(Date::new(year.try_into().ok()?, month.try_into().ok()?, day.try_into().ok()?).ok()?.into())
                .ticks;
        let ticks = midnight
            + seconds * SECOND
            + (format!("{fraction:0<9}").parse::<i64>().ok().filter(|_| fraction.len() <= 9)? + 50) / 100;
        Some(Moment { ticks, offset_minutes: offset_minutes as i16 })
    }

    pub fn format(self, from: Type, style: Option<i64>) -> String {
        let iso = matches!(style, Some(126 | 127));
        let fraction = if from.base == Base::DateTime {
            (self.ticks % SECOND + 5000) / 10_000 * 10_000
        } else {
            self.ticks % SECOND
        };
        let digits = if iso && fraction == 0 || style == Some(120) { 0 } else { usize::from(from.scale) };
        let (time, fraction) = (self.civil(), format!(".{fraction:07}"));
        let (date, clock) = (
            time.strftime("%Y-%m-%d"),
            format!("{}{}", time.strftime("%H:%M:%S"), if digits > 0 { &fraction[..=digits] } else { "" }),
        );
        let (gap, minutes) = (if iso { "T" } else { " " }, self.offset_minutes.abs());
        match from.base {
            Base::Date => date.to_string(),
            Base::Time => clock,
            Base::DateTime | Base::SmallDateTime if style.is_none() => time.strftime("%b %e %Y %l:%M%p").to_string(),
            Base::DateTimeOffset => {
                format!(
                    "{date}{gap}{clock}{}{}{:02}:{:02}",
                    gap.replace('T', ""),
                    if self.offset_minutes < 0 { '-' } else { '+' },
                    minutes / 60,
                    minutes % 60
                )
            }
            _ => format!("{date}{gap}{clock}"),
        }
    }
}

/// The year, month and day, as us_english reads them. A year of two digits lies from 1950 to 2049.
fn parse_date(text: &str) -> Option<(i64, i64, i64)> {
    let months = "january february march april may june july august september october november december";
    let month_of = |word: &str| {
        let word = word.to_lowercase();
        months.split(' ').position(|name| name == word || name[..3] == word).map(|at| at as i64 + 1)
    };
    let year_of = |digits: &str| match (digits.len(), digits.parse().ok()?) {
        (4, year) => Some(year),
        (2, year) => Some(year + if year < 50 { 2000 } else { 1900 }),
        _ => None,
    };
    let parts: Vec<_> = text.split(['-', '/', '.', ' ', ',']).filter(|part| !part.is_empty()).collect();
    let (year, month, day) = match parts[..] {
        [packed] if matches!(packed.len(), 6 | 8) && packed.is_ascii() => {
            let (year, rest) = packed.split_at(packed.len() - 4);
            (year, &rest[..2], &rest[2..])
        }
        [year, month, day] if year.len() == 4 && month_of(year).is_none() => (year, month, day),
        [day, month, year] if month_of(month).is_some() => (year, month, day),
        [month, day, year] => (year, month, day),
        _ => return None,
    };
    Some((year_of(year)?, month_of(month).or(month.parse().ok())?, day.parse().ok()?))
}
