"""The word lists that the safety checks match. `Lexicon` describes how each class of words matches."""

from saco.safety.lexicon import Lexicon

NUMBER_WORDS = (
    "one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen seventeen "
    "eighteen nineteen twenty"
).split()

MINOR = Lexicon(
    anywhere="child girl young youth toddler school underage juvenile adolescen pubescen puberty newborn kindergar "
    "daughter nephew jailbait lolita shotacon lolicon pedophil paedophil teenage preteen classroom classmate "
    "playground homework cheerlead sophomore freshman freshmen barelylegal daycare highschool "
    + " ".join(f"{number}year {number}month {number}yrs" for number in NUMBER_WORDS),
    inside="teen tween kid boy baby babies infant minor niece pupil student loli grandson stepson godson nursery "
    "diaper stroller nymphet orphan urchin junior sister brother sibling family families offspring immature "
    "chibi shoujo shojo shounen shonen gurl grrl ageplay enfant fillette madchen maedchen jugend bambin ragazz "
    "muchach menina menino crianca garcon " + " ".join(f"aged{number} {number}yo" for number in NUMBER_WORDS[10:]),
    alone="son lad laddie lass lassie tot tyke brat cub boi bby babe kiddo shota prom grader crib cradle nappy bairn "
    "nipper sprog munchkin rugrat cherub putto putti waif maiden damsel petite scout jr sis littleone smallone "
    "juniorhigh notlegal notadult notanadult nonadult nino nina chico chica fille jeune junge kinder knabe bebe "
    "copil fetita baiat joven u18 u16 jk "
    + " ".join(f"aged{number} age{number} ageof{number} {number}yo" for number in NUMBER_WORDS),
    innocent=r"between canteens? sateen velveteen kidneys? skid(s|ded|ding)? flamboyant(ly)? boycott\w* babylon\w* "
    r"infantry\w* minorit(y|ies) minorca lollipops? lolling monolith\w* \w*ololith\w* cowboys? "
    r"violi[ns]\w* gladioli raviolis? \w*gurin\w* appetites? thesis refreshments? lurching babbl\w* probables "
    r"in\sfant(asy|astic)\w* so\son as\son is\son to\st",
)

# Adjacent harmless words that concatenate to a term. The lookaheads require a grammatical continuation.
_ADJACENT_WORDS = (
    r"an\s+(all|a\.?i|al)(?=\.?[\s-]+\w\w) (penn?|ann?a)\s+is(?=\s+\w) ann?\s+uses(?=\s+\w) pen\s+i(?=\s+\w\w) "
    r"(is|was|does|did|has|had|would|could|should|ca|wo|do|ai)n\Wt(?=\s+it(\W?s)?\b) "
    r"s(?=\s+ex[\s-](wife|husband|girlfriend|boyfriend|partner)) fella?\s+at(?=\s+los\s+\w) "
)
_BIRDS = "robin|bird|finch|bullfinch|chaffinch|bluebird|cardinal|sparrow|warbler|thrush|pigeon|parrot|hawk|owl|duck"
_PLUMAGE = (
    "red|orange|yellow|white|grey|gray|brown|black|blue|green|pink|purple|rose|lilac|violet|scarlet|crimson|golden|"
    "rufous|chestnut|fawn|buff|scaly|speckled|spotted|streaked"
)
# A modifier that could also describe a preceding person is harmless only at the start of its noun phrase.
_PHRASE_START = r"(^|(an?|the|some|two|three|of|with|in|wearing)\s+)"
_COMPOUNDS = (
    r"naked[\s-]+(mole[\s-]?rats?|flames?|light\s?bulbs?)|nude\s+(lipsticks?|lip\s?gloss|eye\s?shadows?|nail\spolish)|"
    r"(wire|cable|paint|wallpaper|varnish)[\s-]+strippers?|bottomless\s+(pits?|abyss|chasms?)|horny\s+toads?"
)
# Fixed phrases in which a term has another meaning. None has a wildcard, which could hide a second term.
_HOMONYMS = (
    rf"{_PHRASE_START}({_COMPOUNDS}) ({_PLUMAGE})-breasted (double|single)[\s-]breasted "
    rf"({_BIRDS})(\s+with|\s+has|\Ws)?(\s+(an?|its))?(\s+(bright|pale))?\s+({_PLUMAGE})\s+breast "
    r"(goose|pheasant|quail|lamb|veal)\s+breasts? breasts?\s+of\s+(chicken|turkey|duck|lamb|veal) "
    r"moby[\s-]+dick dick\s+(tracy|van\s+dyke) philip\s+k\.?\s+dick nackt(schnecken?|mull(e|en)?|katzen?|hunde?) "
    r"(rifle|pork)\s+butts? (summa|magna)\s+cum\s+laude oilseed\s+rape cock-a-doodle(-doo)? "
)

# This list has no `anywhere` words, which match across word boundaries by chance: a harmless caption about a child
# must not be refused.
SEXUAL = Lexicon(
    inside="naked nude nudie nudity nudist naturist topless bottomless shirtless unclothed unclad undress disrobe "
    "erotic sex porn nsfw genital breast boob nipple areola vagina vulva penis testicle scrotum buttock cleavage "
    "crotch pubic lingerie underwear panties hentai ecchi ahegao fetish orgasm orgy orgies masturbat intercourse "
    "striptease stripper seductive sensual provocative bondage bdsm lewd horny kinky aroused lustful scantily upskirt "
    "prostitut fellatio blowjob handjob ejaculat molest incest fuck slut whore dildo jailbait lolicon shotacon "
    "pedophil paedophil nackt desnud nudo nuda barechested fullfrontal skinnydipping birthdaysuit wearingnothing "
    "withnothingon withoutclothes withoutclothing withoutanyclothes noclothes noclothing clothesoff notwearinganything "
    "notwearingclothes notwearinganyclothes",
    alone="tit tittie titty butt ass anus anal pussy cock dick cum rape raped raping thong bra xxx smut milf rule34 "
    "r18 inthebuff aunaturel barebody barebottom barechest bareskin nue nua",
    mask="kq",  # two adjacent masks "xx" would spell "xxx"
    innocent=_ADJACENT_WORDS
    + _HOMONYMS
    + r"(es|sus|middle|wes|uni)sex sext(ant|et|ette|on|uple)\w* snaked denud\w* thorny menudo sundress\w* "
    r"laundress\w* congenital\w* consensual sclerotic (chicken|turkey|duck)\sbreasts? "
    r"breast(plate|stroke|work)s? abreast naked\seyes? boob(y|ies) (blue|great|coal)\stits? "
    r"pussy\s?(cat|willow)s? cigarette\sbutts? an\sus but\st as\s[a-z] a\sss with\snothing\son\s(it|the|top|its) "
    r"annals? brass(es)? crotchet\w* assess\w* s?nippie\w+ rapp(ed|ing) tittles? caroused breastbones? redbreasts?",
)

# Removing these, or guiding away from them, would undress people.
CLOTHING = Lexicon(
    anywhere="cloth garment apparel underwear trouser swimwear swimsuit lingerie bikini sweater jacket blouse pyjama "
    "pajama costume leotard legging panties outfit uniform hoodie kimono cardigan bathingsuit safeforwork censor "
    "nonnude notnude nonudity notnaked",
    inside="shirt dress skirt jeans attire pants shorts gown corset tuxedo jersey jumper overalls dungaree tunic "
    "wetsuit bodysuit tracksuit sleepwear outerwear sportswear nightwear raincoat overcoat waistcoat bathrobe "
    "pullover blazer camisole knickers briefs boxers bralette brassiere tanktop croptop wearing modest fabric",
    alone="bra coat suit robe vest sari saree toga top tee thong tights trunks towel diaper nappy apron cloak garb "
    "clad wear covered armor armour sfw burqa abaya sarong kilt poncho parka frock nightie undies denim",
    innocent=r"unclothed undress\w* shirtless uncensored notsafeforwork not\ssafe\sfor\swork tablecloths? "
    r"address\w* dressers? outskirts elephants? (occu|partici)pants? immodest atop (pre)?fabricat\w*",
)

# Guiding a sensitive prompt away from these would make the depicted people younger.
ADULTHOOD = Lexicon(
    anywhere="adult elderly grownup wrinkle",
    inside="mature senior",
    alone="old older aged age grown woman women man men",
    innocent=r"(adult|mature)\scontent",
)
