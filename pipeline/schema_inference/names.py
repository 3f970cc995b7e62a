"""Heuristics on column names, in English and Chinese."""

import re
from enum import Enum, IntEnum, auto
from typing import Literal

type NameHint = Literal["id", "quantity", "time"]

_WORDS_BY_HINT: dict[NameHint, str] = {
    "id": """id uid uuid guid key code zip postcode sku hash user item product customer account
        session device ad advertiser brand category cat cate shop store seller merchant author
        app site city country region province state type class channel model os ip
        tag phone slot 编号 编码 号 邮编 用户 商品 城市 类型 类别""",
    "quantity": """age count cnt num total sum avg mean min max price amount cost income salary
        revenue spend balance score rate ratio pct ctr clicks views impressions visits orders
        purchases likes followers sales seconds secs minutes hours days duration length len size
        width height weight distance year quantity qty frequency freq popularity depth tenure
        年龄 价格 金额 数 量 时长 收入""",
    "time": "time timestamp ts date datetime dt day hour at epoch created updated 时间 日期",
}
_HINT_BY_WORD = {word: hint for hint, words in _WORDS_BY_HINT.items() for word in words.split()}
_LABEL_NAMES = {
    "label",
    "target",
    "y",
    "click",
    "clicked",
    "clk",
    "converted",
    "conversion",
    "标签",
}
# These id words name an identifier. The others name an entity, which may also be counted.
_IDENTIFIER_PATTERN = re.compile(r"u?u?id|guid|key|code|zip|postcode|sku|hash|.*(号|编码|邮编)")
_COUNT_PREFIXES = {"n", "num", "nb", "count", "cnt", "total", "sum", "avg", "mean"}
_TIMESTAMP_WORDS = {"timestamp", "ts", "epoch", "unix", "date", "datetime"}
_ID_SUFFIX_PATTERN = re.compile(r"(\w+)id")  # such as `userid`
_ENGAGEMENT_PATTERN = re.compile(
    r"dwell.*|(skip|dismiss|bounce|dislike|watch|play|stay)(p?ed|d|time)?"
)
# Whole names, with "_" between words. Any other word, as in `liked_before`, `avg_dwell_ms` or
# `follows_author`, may make the column a state that precedes the request.
_REACTION_NAME_PATTERN = re.compile(
    r"((is|was|did)_?)?((video|page|profile|post|comment|long)_)?"
    r"((dis)?liked?|hated?|(re)?shared?|saved?|favou?rited?|purchased?|completed?|bought|buy|reply"
    r"|(follow|comment|forward|collect|bookmark|retweet|repost|finish|enter|click|convert|dismiss"
    r"|download|play|watch)(ed)?|replied|conversion|skip(ped)?|bounced?|long_?view"
    r"|add(ed)?_?(to_?)?cart)(_flag)?|(是否)?(点赞|关注|评论|转发|分享|收藏|加购|购买|完播)"
)
_REACTION_AMOUNT_NAME_PATTERN = re.compile(
    r"((video|page|profile|post|comment)_)?(dwell|(dwell|stay|watch|play|view|scroll)(ed)?_?"
    r"(time|duration|depth|ratio|pct|percent|progress|ms|secs?|seconds))(_(m?s|secs?|seconds))?"
    r"|(播放|停留|观看)时长"
)
_ATTRIBUTE_DATE_PATTERN = re.compile(
    r"(birth|sign|regist|join|enrol|subscri|member|hire|install|activat|releas|publi|upload|launch"
    r"|premier|found|expir|renew|deadline|last|first|updat|modif|checkin|checkout|depart|arriv"
    r"|deliver|ship|ingest|export|snapshot).*|dob|bday|born|reg|pub|built|added|listed|posted|opened"
    r"|prev|previous|prior|latest|next|since|until|valid|due|end|ends|check|load|loaded|etl"
    r"|.*(生日|出生|注册|发布|上架|到期|过期|上次|最近|最后|首次|更新).*"
)
_EVENT_DATE_PATTERN = re.compile(
    r"(event|impression|request|exposure|click|view|log)(ed|ged|time|date)?|imp|req|shown?|served"
    r"|occurred|.*(曝光|请求|事件|点击|日志).*"
)
_GENERIC_DATE_PATTERN = re.compile(
    r"(date|time|stamp)+|ts|dt|ds|day|hour|when|at|epoch|unix|utc|local|s|ms|us|ns|时间戳?|日期"
)
_DATE_SUFFIX_PATTERN = re.compile(
    r"\w*date|datetime|timestamp|day|dt|at|on|dob|birthday|created|.*日期"
)
_WORD_PATTERN = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[^\0-\x7f]+")

# An id's name is its subject, and optionally one of these words.
_ID_WORDS = "id|uuid|guid|key|no|number|idx|index|hash|token|code|编号|编码|号"
_SUBJECT_PATTERN = re.compile(rf"(.*?)_?((?:{_ID_WORDS})?)")
_GROUP_SUBJECT_PATTERN = re.compile(r"(.*_)?(session|request|page_?view|slate|auction|会话|请求)")
# Without an id word, these may name a count or a text.
_GROUP_ID_SUBJECT_PATTERN = re.compile(
    r"(.*_)?(sess|req|pv|page_?load|impression|impr?|search|srch|serp|visit|display|trace|曝光)"
)
_POSSIBLE_GROUP_SUBJECT_PATTERN = re.compile(r"query|q|s|r")  # `query_id`, `qid`, `sid`, `rid`
_USER_SUBJECT_PATTERN = re.compile(
    r"(.*_)?(user|usr|u|uid|uin|customer|cust|member|visitor|viewer|reviewer|buyer|shopper|player"
    r"|person|subscriber|account|cookie|device|用户)"
)
_ENTITY_SUBJECT_PATTERN = re.compile(
    r"(.*_)?(item|i|product|sku|asin|listing|offer|deal|article|news|story|post|content|doc"
    r"|document|url|video|movie|book|song|track|game|stream|room|job|hotel|ad|creative|campaign"
    r"|advertiser|author|creator|seller|merchant|shop|store|brand|category|tag|site|app|publisher"
    r"|client|household|email|phone|ip|商品)"
)
_ROW_INDEX_NAME_PATTERN = re.compile(
    r"unnamed: ?\d+(\.\d+)*(_[xy])?|(__index_)?level_\d+_*|index|idx|_c0|column0|\.\.\.1"
    r"|row_?(id|index|idx|num|number|no|nr)?"
)
_DISPLAY_WORDS = (
    "display|displayed|shown|served|final|impression|imp|result|serp|page|feed|list|slate|carousel"
    "|grid|screen|search|request|item|ad|rec|reco|展示|曝光"
)
_POSITION_NAME_PATTERN = re.compile(
    rf"(({_DISPLAY_WORDS})_?)*(position|posn?|slot|rank|位置|位次|坑位)"
    rf"(_?(index|idx|no|num|number))?(_(in|on)(_({_DISPLAY_WORDS})s?)+)?"
)
_SORT_ORDER_WORDS = {"rank", "ranking", "position", "pos"}


class IdSubject(Enum):
    """What the name of a column says that it identifies."""

    UNKNOWN = auto()
    GROUP = auto()  # a request, a page view or a session
    POSSIBLE_GROUP = auto()  # query_id: either one search, or a text that is searched again
    USER = auto()
    ENTITY = auto()  # anything else that outlives a session, such as an item


class EventTimeEvidence(IntEnum):
    """How strongly the name of a date column suggests that it is the event time."""

    ATTRIBUTE = 0  # signup_date
    UNKNOWN = 1
    GENERIC = 2  # timestamp
    EVENT = 3  # shown_at


def infer_name_hint(name: str) -> NameHint | None:
    """Return the type that the last recognized word of `name` implies: `user_age` is a quantity."""
    words = _split_words(name)
    if len(words) > 1 and (words[0] in _COUNT_PREFIXES or "per" in words[1:-1]):
        return "quantity"
    if "by" in words[1:-1] and infer_name_hint("_".join(words[: words.index("by")])) == "quantity":
        return "quantity"
    for word in reversed(words):
        id_match = _ID_SUFFIX_PATTERN.fullmatch(word)
        if id_match and id_match[1] in _HINT_BY_WORD:
            return "id"
        # Chinese has no word boundaries, so its last word is the last two characters or one.
        suffixes = [word] if word.isascii() else [word[-2:], word[-1:]]
        for suffix in suffixes:
            if suffix in _HINT_BY_WORD:
                return _HINT_BY_WORD[suffix]
    return None


def is_identifier_name(name: str) -> bool:
    """Return whether `name` ends in a word for an identifier, unlike `user` or `user_id_7d`."""
    last_word = "".join(_split_words(name)[-1:])
    if infer_name_hint(name) != "id":
        return False
    if _IDENTIFIER_PATTERN.fullmatch(last_word):
        return True
    id_match = _ID_SUFFIX_PATTERN.fullmatch(last_word)
    return bool(id_match and id_match[1] in _HINT_BY_WORD)


def is_ambiguous_number_name(name: str) -> bool:
    """Return whether `name` may denote a count or an id, as `order_num` does."""
    return _split_words(name)[1:][-1:] == ["num"]


def has_timestamp_word(name: str) -> bool:
    """Return whether any word of `name` denotes a point in time, as in `date_key`."""
    return not _TIMESTAMP_WORDS.isdisjoint(_split_words(name))


def classify_date_name(name: str) -> EventTimeEvidence:
    """Return whether `name` denotes the event's time, an entity's attribute, or any date."""
    words = _split_words(name)
    is_creation_time = not {"create", "created", "creation"}.isdisjoint(words)
    has_entity = any(_HINT_BY_WORD.get(word) == "id" for word in words)
    if (is_creation_time and has_entity) or any(map(_ATTRIBUTE_DATE_PATTERN.fullmatch, words)):
        return EventTimeEvidence.ATTRIBUTE
    if any(map(_EVENT_DATE_PATTERN.fullmatch, words)):
        return EventTimeEvidence.EVENT
    if words and all(map(_GENERIC_DATE_PATTERN.fullmatch, words)):
        return EventTimeEvidence.GENERIC
    return EventTimeEvidence.UNKNOWN


def classify_id_name(name: str) -> IdSubject:
    """Return the subject of `name`: a group for `userSessionId`, and a user for `session_user`."""
    match = _SUBJECT_PATTERN.fullmatch("_".join(_split_words(name)))
    assert match
    subject, id_word = match.groups()
    if _GROUP_SUBJECT_PATTERN.fullmatch(subject) and infer_name_hint(name) != "quantity":
        return IdSubject.GROUP
    if id_word and _GROUP_ID_SUBJECT_PATTERN.fullmatch(subject):
        return IdSubject.GROUP
    if id_word and _POSSIBLE_GROUP_SUBJECT_PATTERN.fullmatch(subject):
        return IdSubject.POSSIBLE_GROUP
    if _USER_SUBJECT_PATTERN.fullmatch(subject):
        return IdSubject.USER
    return IdSubject.ENTITY if _ENTITY_SUBJECT_PATTERN.fullmatch(subject) else IdSubject.UNKNOWN


def is_row_index_name(name: str) -> bool:
    """Return whether data frame libraries give `name` to a saved index, such as `Unnamed: 0`."""
    return bool(_ROW_INDEX_NAME_PATTERN.fullmatch(name.lower()))


def is_position_name(name: str) -> bool:
    """Return whether `name` denotes where a row was displayed, such as `slot` or `feed_rank`."""
    return bool(_POSITION_NAME_PATTERN.fullmatch("_".join(_split_words(name))))


def is_sort_order_name(name: str) -> bool:
    """Return whether `name` denotes an order other than the displayed one, as `price_rank` does."""
    return not _SORT_ORDER_WORDS.isdisjoint(_split_words(name)) and not is_position_name(name)


def is_date_name(name: str) -> bool:
    """Return whether `name` denotes a date. `watch_time` does not: it is probably a duration."""
    words = _split_words(name)
    return (
        classify_date_name(name) == EventTimeEvidence.GENERIC
        or words[-2:] == ["event", "time"]
        or any(map(_DATE_SUFFIX_PATTERN.fullmatch, words[-1:]))
    )


def is_engagement_name(name: str) -> bool:
    """Return whether `name` denotes a user's response, such as `clicked` or `dwell_ms`."""
    return is_label_name(name) or any(map(_ENGAGEMENT_PATTERN.fullmatch, _split_words(name)))


def is_reaction_name(name: str) -> bool:
    """Return whether `name` denotes only an action on the item shown, such as `is_like`."""
    return bool(_REACTION_NAME_PATTERN.fullmatch("_".join(_split_words(name))))


def is_reaction_amount_name(name: str) -> bool:
    """Return whether `name` denotes only the attention to the item shown, such as `dwell_ms`."""
    return bool(_REACTION_AMOUNT_NAME_PATTERN.fullmatch("_".join(_split_words(name))))


def is_label_name(name: str) -> bool:
    """Return whether `name` is a conventional name of a label, such as `is_click` or `y`."""
    return name.lower().removeprefix("is").strip("_ ") in _LABEL_NAMES


def _split_words(name: str) -> list[str]:
    """Return the lower-case words of the snake_case or camelCase `name`, without digits."""
    return [word.lower() for word in _WORD_PATTERN.findall(name)]
