"""The vocabulary of the wide dataset: its objects, styles and places."""

from dataclasses import dataclass
from typing import NamedTuple

LANGUAGES = ("es", "fr", "de")


@dataclass(frozen=True)
class ObjectClass:
    group: str  # the objects of a group are hard negatives for each other
    icon_name: str
    plural: str
    synonyms: tuple[str, ...]
    translations: dict[str, str]  # by language, with the article
    implicit_phrases: tuple[str, ...]  # they imply the object without naming it


class StyleWords(NamedTuple):
    adjectives: tuple[str, ...]  # before an object's name
    suffixes: tuple[str, ...]  # after the whole caption


# name | icon | plural | synonyms | Spanish, French, German | implicit phrases
_ROWS_BY_GROUP = {
    "buildings": """
church | church | churches | chapel, cathedral | una iglesia, une église, eine Kirche | a wedding, sunday worship
castle | castle | castles | fortress, citadel | un castillo, un château, eine Burg | a fairy tale, a medieval siege
house | house | houses | cottage, home | una casa, une maison, ein Haus | moving day, life in the suburbs""",
    "canopies": """
parachute | parachute | parachutes | chute, paraglider | un paracaídas, un parachute, ein Fallschirm | \
skydiving, an airdrop
umbrella | umbrella | umbrellas | brolly, parasol | un paraguas, un parapluie, ein Regenschirm | a rainy day, a downpour
balloon | balloon | balloons | inflatable, helium float | un globo, une baudruche, ein Luftballon | \
a birthday, a funfair""",
    "balls": """
soccer ball | soccer-ball | soccer balls | football, footie ball | \
un balón de fútbol, un ballon de foot, ein Fußball | the world cup, a penalty kick
basketball | basketball | basketballs | hoop ball, b-ball | \
un balón de baloncesto, un ballon de basket, ein Basketball | a slam dunk, a free throw
baseball | baseball | baseballs | hardball, softball | \
una pelota de béisbol, une balle de baseball, ein Baseball | the ninth inning, a grand slam hit""",
    "vehicles": """
car | automobile | cars | automobile, sedan | un coche, une voiture, ein Auto | a driving lesson, a traffic jam
bus | bus | buses | coach, shuttle | un autobús, un autocar, ein Omnibus | public transport, a guided tour
tractor | tractor | tractors | farm vehicle, farm machine | un tractor, un tracteur, ein Traktor | \
harvest time, ploughing season""",
    "fruit": """
apple | red-apple | apples | pippin, russet | una manzana, une pomme, ein Apfel | an orchard, cider making
tomato | tomato | tomatoes | beefsteak, marzano | un tomate, une tomate, eine Tomate | ketchup making, a salad garden
strawberry | strawberry | strawberries | berry, red berry | una fresa, une fraise, eine Erdbeere | \
jam making, a summer dessert""",
    "animals": """
cat | cat-face | cats | kitty, tabby | un gato, un chat, eine Katze | a loud purr, a mouse hunt
dog | dog-face | dogs | hound, pooch | un perro, un chien, ein Hund | a loud bark, a game of fetch
fox | fox | foxes | vixen, reynard | un zorro, un renard, ein Fuchs | a henhouse raid, a cunning trick""",
    "plants": """
cactus | cactus | cacti | saguaro, succulent | un nopal, un cactus, ein Kaktus | the wild west, a long drought
palm tree | palm-tree | palm trees | coconut palm, date palm | una palmera, un palmier, eine Palme | \
a tropical holiday, an oasis
pine tree | evergreen-tree | pine trees | fir, spruce | un pino, un sapin, eine Tanne | christmas, the taiga""",
    "snacks": """
hamburger | hamburger | hamburgers | burger, cheeseburger | una hamburguesa, un hamburger, ein Hamburger | \
fast food, a barbecue
doughnut | doughnut | doughnuts | donut, cruller | una rosquilla, un beignet, ein Krapfen | \
a coffee break, a glazed treat
cookie | cookie | cookies | biscuit, shortbread | una galleta, un biscuit, ein Keks | a bake sale, tea time""",
}


def _parse_objects() -> dict[str, ObjectClass]:
    objects = {}
    for group, rows in _ROWS_BY_GROUP.items():
        for row in rows.strip().splitlines():
            name, icon_name, plural, synonyms, translations, implicit_phrases = row.split(" | ")
            objects[name] = ObjectClass(
                group=group,
                icon_name=icon_name,
                plural=plural,
                synonyms=tuple(synonyms.split(", ")),
                translations=dict(zip(LANGUAGES, translations.split(", "), strict=True)),
                implicit_phrases=tuple(implicit_phrases.split(", ")),
            )
    return objects


OBJECTS = _parse_objects()
STYLES = {
    "sepia": StyleWords(("sepia", "sepia-toned"), ("in sepia", "in sepia style", "as an antique photograph")),
    "neon": StyleWords(("neon", "neon-lit"), ("in neon", "in neon style", "as a glowing sign")),
}
# The prepositional phrase of each place, in the order of `LANGUAGES`.
PLACE_TRANSLATIONS = {
    "meadow": ("en un prado", "dans un pré", "auf einer Wiese"),
    "beach": ("en la playa", "sur la plage", "am Strand"),
    "snow": ("en la nieve", "dans la neige", "im Schnee"),
    "night": ("de noche", "la nuit", "bei Nacht"),
    "road": ("en una calle", "sur une route", "auf einer Straße"),
    "sunset": ("al atardecer", "au coucher du soleil", "bei Sonnenuntergang"),
}


def get_hard_negatives(object_name: str) -> list[str]:
    """Return the other objects of the same group."""
    group = OBJECTS[object_name].group
    return [name for name, object_class in OBJECTS.items() if object_class.group == group and name != object_name]
