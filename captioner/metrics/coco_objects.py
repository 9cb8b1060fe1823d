"""Finding COCO's 80 objects in an English sentence.

The table has the names that CHAIR's authors list (Rohrbach et al. 2018, in LisaAnne/Hallucination),
and further ones that are model-written.
"""

from collections.abc import Sequence
from functools import cache

from captioner.text.tokenizer import tokenize

# Each object's other names, in the singular. People's misspellings are among them.
SYNONYMS = {
    "person": (
        "man, woman, boy, girl, child, kid, baby, toddler, infant, teen, teenager, youngster, "
        "adult, lady, gentleman, guy, male, female, human, individual, someone, somebody, folks, "
        "crowd, family, mother, mom, father, dad, parent, son, daughter, brother, sister, husband, "
        "wife, grandmother, grandfather, friend, bride, groom, player, athlete, batter, pitcher, "
        "catcher, umpire, referee, goalie, skier, snowboarder, skateboarder, skater, surfer, "
        "swimmer, rider, jockey, cowboy, cyclist, bicyclist, biker, motorcyclist, driver, pilot, "
        "passenger, pedestrian, traveler, tourist, hiker, spectator, onlooker, shopper, customer, "
        "vendor, worker, chef, baker, waiter, farmer, student, teacher, doctor, soldier, officer, "
        "policeman, cop, fireman, firefighter, businessman, photographer, foreigner, caller, "
        "offender, coworker, trespasser, patient, politician, grandchild, serviceman, walker, "
        "drinker, thief, buyer, camper, solider, hunter, villager"
    ),
    "bicycle": "bike, mountain bike, tricycle, unicycle, minibike, trike",
    "car": (
        "automobile, sedan, taxi, taxicab, cab, suv, jeep, van, minivan, limousine, hatchback, "
        "coupe, limo"
    ),
    "motorcycle": "motorbike, motor bike, motor cycle, dirt bike, dirtbike, moped, scooter",
    "airplane": (
        "plane, aeroplane, air plane, aircraft, airliner, jet, jetliner, biplane, seaplane, "
        "monoplane, airbus"
    ),
    "bus": "minibus, schoolbus, double decker, trolley",
    "train": (
        "locomotive, tram, streetcar, caboose, boxcar, train car, rail car, cable car, tramway"
    ),
    "truck": "pickup, lorry, firetruck, fire engine, semi truck, tractor trailer, hauler",
    "boat": (
        "ship, sailboat, motorboat, speedboat, rowboat, tugboat, houseboat, canoe, kayak, yacht, "
        "ferry, barge, gondola, dinghy, raft, liner, powerboat, skiff, catamaran, pontoon, vessel, "
        "trawler, ferryboat, watercraft, schooner, sailboard, paddleboat, lifeboat, freighter, "
        "steamboat, riverboat, battleship, steamship"
    ),
    "traffic light": "traffic signal, stoplight, stop light, street light, streetlight",
    "fire hydrant": "hydrant, firehydrant, fire plug",
    "stop sign": "",
    "parking meter": "meter",
    "bench": "pew",
    "bird": (
        "duck, duckling, goose, swan, gull, seagull, pigeon, dove, parrot, parakeet, owl, eagle, "
        "hawk, falcon, crow, raven, sparrow, finch, robin, hummingbird, woodpecker, pelican, "
        "heron, egret, stork, flamingo, penguin, peacock, ostrich, vulture, rooster, hen, "
        "waterfowl, mallard, seabird, osprey, blackbird, fowl, shorebird, chickadee, quail, "
        "bluebird, kingfisher, buzzard, willet, bluejay, cormorant, loon, gosling, waterbird, "
        "pheasant, sandpiper, turkey, oriole, cowbird, warbler, magpie, cockatiel, lorikeet, "
        "puffin, condor, macaw, peafowl, cockatoo, songbird"
    ),
    "cat": "kitten, kitty, feline, tabby",
    "dog": (
        "puppy, pup, doggy, doggie, canine, hound, terrier, retriever, labrador, poodle, pug, "
        "bulldog, bull dog, pit bull, pitbull, beagle, collie, husky, spaniel, dachshund, "
        "chihuahua, corgi, greyhound, dalmatian, rottweiler, german shepherd, sheep dog, sheepdog, "
        "schnauzer, doberman, mutt, weimaraner, cocker, brindle, whippet"
    ),
    "horse": (
        "pony, foal, colt, mare, stallion, racehorse, horseback, equine, palomino, mustang, "
        "clydesdale, bronc, bronco"
    ),
    "sheep": "lamb, ram, ewe, goat",
    "cow": "cattle, bull, ox, heifer, steer, calf, holstein, buffalo, zebu, bison",
    "elephant": "",
    "bear": "grizzly, panda",
    "zebra": "",
    "giraffe": "",
    "backpack": "back pack, rucksack, knapsack, book bag",
    "umbrella": "parasol",
    "handbag": "hand bag, purse, wallet, briefcase",
    "tie": "necktie, bowtie, bow, bow tie",
    "suitcase": "suit case, luggage, baggage",
    "frisbee": "frisbe, flying disc",
    "skis": "ski",
    "snowboard": "snow board",
    "sports ball": "ball",
    "kite": "",
    "baseball bat": "bat",
    "baseball glove": "mitt, glove",
    "skateboard": "skate board",
    "surfboard": (
        "surf board, boogie board, paddle board, longboard, skimboard, shortboard, wakeboard"
    ),
    "tennis racket": "racket, racquet",
    "bottle": "",
    "wine glass": "wineglass, glass of wine, glasses of wine, champagne glass, goblet",
    "cup": "mug, teacup",
    "fork": "",
    "knife": "pocketknife",
    "spoon": "teaspoon, tablespoon",
    "bowl": "container",
    "banana": "",
    "apple": "",
    "sandwich": "burger, hamburger, cheeseburger, sub, panini, hoagie",
    "orange": "orange slice, orange wedge, tangerine, clementine",
    "broccoli": "",
    "carrot": "",
    "hot dog": "hotdog, chili dog, frankfurter",
    "pizza": "",
    "donut": "doughnut, bagel",
    "cake": "cupcake, cup cake, cheesecake, shortcake, coffeecake, pancake",
    "chair": "armchair, highchair, stool, seat",
    "couch": "sofa, loveseat, love seat, futon, recliner, settee, chesterfield",
    "potted plant": "houseplant, house plant, pot plant",
    "bed": "mattress",
    "dining table": "table, desk",
    "toilet": "urinal, commode, toilet bowl, lavatory, potty, toilet seat",
    "tv": "television, monitor, computer screen, televison",
    "laptop": (
        "lap top, macbook, netbook, notebook computer, computer, notebook, lenovo, laptop computer"
    ),
    "mouse": "",
    "remote": "controller, wiimote",
    "keyboard": "key board",
    "cell phone": "phone, cellphone, smartphone, iphone, mobile phone, telephone, phon",
    "microwave": "microwave oven",
    "oven": "stove, stovetop, stove top oven, toaster oven",
    "toaster": "",
    "sink": "basin, washbasin",
    "refrigerator": "fridge, freezer",
    "book": "paperback, textbook",
    "clock": "",
    "vase": "",
    "scissors": "scissor, shears",
    "teddy bear": "teddybear, teddy, stuffed bear, toy bear, plush bear",
    "hair drier": "hair dryer, hairdryer, blow dryer",
    "toothbrush": "tooth brush",
}
# Phrases that hold an object's name and do not say that it is there.
_NO_OBJECT = (
    "train station, train track, train platform, train yard, bus stop, bus station, car park, "
    "bike lane, bike path, bike rack, ski slope, ski lift, ski resort, ski pole, ski jump, "
    "ski gear, jet ski, ball park, ball game, ball field, ball cap, toilet paper, toilet brush, "
    "mouse pad, pizza box, pizza cutter, pizza shop, donut shop, book shelf, book case, dog park, "
    "bird feeder, bird bath, bird house, flower bed, river bed, at bat, to bat, tie dye, "
    "man made, family room, remote area, pay phone, phone booth, luggage cart, baggage claim"
)
_IRREGULAR = {
    "person": "people",
    "child": "children",
    "goose": "geese",
    "mouse": "mice",
    "ox": "oxen",
}
# Before another name these only describe it: a baby elephant, a passenger train, an apple laptop.
_QUALIFIERS = frozenset(
    {"baby", "adult", "mother", "male", "female", "passenger", "jet", "pickup", "apple", "teddy"}
    | {"taxi", "kitty", "tabby", "puppy", "grizzly", "panda", "computer", "brindle", "turkey"}
)
_QUALIFIED = frozenset({"animal", "animals", "cub", "polar"})
_COLOURS = frozenset(
    {"red", "yellow", "green", "blue", "purple", "pink", "brown", "black", "white", "gray", "grey"}
)
_BEFORE_A_COLOUR = frozenset({"is", "are", "in", "painted", "wearing", "bright"})
_AFTER_A_NOUN = frozenset(
    {"", "a", "an", "and", "or", "on", "in", "with", "next", "near", "beside", "at", "to", "that"}
    | {"is", "are", "has", "sits", "sit", "sitting", "cut", "sliced", "hanging"}
)


def objects_in(sentence: str) -> list[tuple[str, str]]:
    """Each mention, as its words and its object. The longest name wins: a hot dog is no dog."""
    words = words_of(sentence)
    mentions, end, first_words = [], 0, _first_words()
    for start, word in enumerate(words):
        if word in first_words and start >= end:
            end, found = _name_at(words, start)
            if found and not (end == start + 1 and _is_adjective(words, start)):
                mentions.append((" ".join(words[start:end]), found))
    return mentions


def words_of(sentence: str) -> list[str]:
    return " ".join(tokenize(sentence)).replace("-", " ").split()


def object_called(name: str) -> str | None:
    return _names().get(tuple(name.lower().replace("_", " ").split()))


def _name_at(words: Sequence[str], start: int) -> tuple[int, str | None]:
    for end in range(min(start + 3, len(words)), start, -1):
        if (phrase := tuple(words[start:end])) in _names():
            return end, _names()[phrase]
    return start + 1, None


def _is_adjective(words: Sequence[str], at: int) -> bool:
    following = words[at + 1] if at + 1 < len(words) else ""
    if words[at] != "orange":
        qualifies = following in _QUALIFIED or _name_at(words, at + 1)[1] is not None
        return words[at] in _QUALIFIERS and qualifies
    return (
        following not in _AFTER_A_NOUN
        or (at > 0 and words[at - 1] in _BEFORE_A_COLOUR)
        or not _COLOURS.isdisjoint(words[max(0, at - 2) : at + 3])
    )


@cache
def _names() -> dict[tuple[str, ...], str | None]:
    lists: dict[str | None, str] = {name: f"{name}, {others}" for name, others in SYNONYMS.items()}
    return {
        (*phrase[:-1], last): found
        for found, listed in (lists | {None: _NO_OBJECT}).items()
        for phrase in filter(None, map(str.split, listed.split(",")))
        for last in (phrase[-1], *_plurals(phrase[-1]))
    }


@cache
def _first_words() -> frozenset[str]:
    return frozenset(phrase[0] for phrase in _names())


def _plurals(word: str) -> list[str]:
    """With the regular form always, since captions also say "sheeps" and "knifes"."""
    forms = [f"{word}s", _IRREGULAR.get(word, word)]
    if word.endswith(("s", "ch", "sh", "x")):
        forms.append(f"{word}es")
    for ending, plural in {"y": "ies", "fe": "ves", "man": "men"}.items():
        if word.endswith(ending):
            forms.append(word.removesuffix(ending) + plural)
    return forms
