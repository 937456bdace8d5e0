"""What a release offered, every later one does. Entries of surface.txt are added, never dropped."""

from .surface import recorded, surface


def test_the_public_surface_is_the_recorded_one():
    found = surface()
    assert not sorted(recorded() - found), "these were released, and must keep working"
