from django.db import migrations, models


class Migration(migrations.Migration):
    initial = True

    operations = [  # noqa: RUF012
        migrations.CreateModel(
            "Product",
            [
                ("name", models.SlugField(primary_key=True, serialize=False)),
                ("stock", models.PositiveIntegerField(default=0)),
            ],
        ),
        migrations.CreateModel(
            "Order",
            [
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("product", models.ForeignKey("storefront.Product", models.PROTECT)),
                ("quantity", models.PositiveIntegerField()),
                ("placed", models.DateTimeField(auto_now_add=True)),
            ],
        ),
    ]
