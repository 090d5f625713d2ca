"""A synthetic retail dataset for the demo and for tests."""

import itertools

import numpy as np

from soda_jax.data.dataset import Dataset

# Within a category, products are listed in typical purchase order.
_PRODUCTS_BY_CATEGORY = {
    "Coffee": (
        "Espresso Machine",
        "Coffee Grinder",
        "Coffee Beans",
        "Milk Frother",
        "Espresso Cups",
        "Descaler",
    ),
    "Camping": (
        "Tent",
        "Sleeping Bag",
        "Sleeping Mat",
        "Camping Stove",
        "Lantern",
        "Folding Chair",
    ),
    "Running": (
        "Running Shoes",
        "Running Socks",
        "Running Shorts",
        "Sports Watch",
        "Water Bottle",
        "Foam Roller",
    ),
    "Baking": (
        "Stand Mixer",
        "Mixing Bowl",
        "Cake Tin",
        "Rolling Pin",
        "Cooling Rack",
        "Piping Bags",
    ),
    "Gardening": (
        "Raised Bed",
        "Potting Soil",
        "Tomato Seeds",
        "Trowel",
        "Watering Can",
        "Pruning Shears",
    ),
    "Photography": ("Camera", "Memory Card", "Zoom Lens", "Camera Bag", "Tripod", "Flash"),
    "Cycling": ("Road Bike", "Bike Helmet", "Bike Lock", "Bike Lights", "Tyre Pump", "Chain Oil"),
    "Painting": ("Easel", "Canvas", "Acrylic Paints", "Paint Brushes", "Palette", "Varnish"),
    "Dogs": ("Dog Bed", "Dog Bowl", "Dog Collar", "Dog Lead", "Chew Toy", "Dog Shampoo"),
    "Guitar": (
        "Electric Guitar",
        "Amplifier",
        "Guitar Cable",
        "Tuner",
        "Guitar Strings",
        "Effects Pedal",
    ),
}
_BRANDS = ("Alderwick", "Brightmoor", "Cobaltine", "Dunmere", "Everlarch")
_PRICE_TIERS = ("Budget", "Classic", "Premium")


def generate_synthetic_dataset(user_count: int = 6000, seed: int = 0) -> Dataset:
    """Simulate `user_count` users who buy a category's products in order.

    Every user has a preferred brand and a preferred price tier.
    """
    products = [
        (category, product)
        for category, product_names in _PRODUCTS_BY_CATEGORY.items()
        for product in product_names
    ]
    items = list(itertools.product(products, _BRANDS, _PRICE_TIERS))
    titles = [f"{brand} {price_tier} {product}" for (_, product), brand, price_tier in items]
    texts = [
        f"title: {title}. brand: {brand}. categories: {category}."
        for title, ((category, _), brand, _) in zip(titles, items, strict=True)
    ]

    rng = np.random.default_rng(seed)
    category_count = len(_PRODUCTS_BY_CATEGORY)
    products_per_category = len(products) // category_count
    variant_shape = len(_BRANDS), len(_PRICE_TIERS)
    catalogue_shape = category_count, products_per_category, *variant_shape
    category_weights = 1 / np.arange(2, category_count + 2)
    category_probabilities = category_weights / category_weights.sum()
    lengths = 4 + rng.geometric(0.2, user_count)
    events = []
    for length in lengths:
        preferred_variant = rng.integers(variant_shape)
        category_index, product_index = 0, products_per_category
        for _ in range(length):
            if product_index >= products_per_category or rng.random() < 0.1:
                category_index = rng.choice(category_count, p=category_probabilities)
                product_index = int(rng.integers(3))
            variant = np.where(rng.random(2) < 0.75, preferred_variant, rng.integers(variant_shape))
            coordinates = category_index, product_index, *variant
            events.append(np.ravel_multi_index(coordinates, catalogue_shape))
            product_index += int(rng.geometric(0.75))
    return Dataset(
        item_ids=[f"P{index:03}" for index in range(len(items))],
        titles=titles,
        texts=texts,
        user_ids=[f"shopper-{index}" for index in range(user_count)],
        lengths=lengths,
        events=np.array(events, np.int32),
        categories=[category for (category, _), _, _ in items],
    )
